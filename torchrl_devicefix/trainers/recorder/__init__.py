"""The drop-in recorder. Pickles name its module."""

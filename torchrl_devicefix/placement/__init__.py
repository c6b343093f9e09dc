"""Which device a thing is on, and moving, packing and waiting. Shared by every area."""

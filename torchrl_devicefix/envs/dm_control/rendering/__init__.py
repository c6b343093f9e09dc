"""Choosing an OpenGL device, and explaining a missing back end."""

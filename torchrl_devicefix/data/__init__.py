"""Fixes for the replay buffers."""

"""Fixes for actors and exploration modules."""

"""Fixes for the collectors that run on one machine."""

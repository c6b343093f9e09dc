"""Fixes for the trainers."""

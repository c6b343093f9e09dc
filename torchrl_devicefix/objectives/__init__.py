"""Fixes for losses, value estimators and target updaters."""

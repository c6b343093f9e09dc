"""Fixes that carry the driver's selection to workers on other machines."""

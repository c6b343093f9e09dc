"""Building a DMControl env: its arguments, specs, seeds and copies."""

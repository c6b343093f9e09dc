"""The fast paths of one DMControl env."""

"""Fixes for the recorder hook, LogValidationReward."""

"""Fixes for GymEnv and GymWrapper. Nothing here imports Gymnasium."""

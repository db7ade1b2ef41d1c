"""Feedback on a run: length, copying, the guard, and the probe that they read."""

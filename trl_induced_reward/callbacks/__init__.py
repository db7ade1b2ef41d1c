"""Feedback on a run: the collapse guard, the KL and length targets, and metrics."""

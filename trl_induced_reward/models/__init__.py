"""Encoding, per-token statistics, sampling, and frozen and lagged copies, for both kinds of model."""

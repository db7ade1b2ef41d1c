"""Samplers, the buffer of their rollouts, and the batch that the loss reads."""

"""TRL trainers and their configs. Each chooses tokens, and a weight for each token."""

"""Where the behavior policy lives."""

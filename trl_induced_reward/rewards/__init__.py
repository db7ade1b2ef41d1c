"""Induced, regression and rule rewards, and their alignment between tokenizers."""

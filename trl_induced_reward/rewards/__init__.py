"""Induced, regression and rule rewards, and the alignment of their credit between tokenizers."""

"""The rewards that the thesis and GOLD compare with."""

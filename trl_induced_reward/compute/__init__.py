"""Forward passes made fast: the output head, packing, decoding and memory budgets."""

"""Chat templates, token ids, spans and vocabularies: how each model reads a row."""

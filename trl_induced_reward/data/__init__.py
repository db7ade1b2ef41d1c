"""Reads files and Hub data sets as `prompt` and `completion`, and writes the commands' results."""

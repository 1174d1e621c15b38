"""Runs one task, from its prompt to its outcome. The entry point is `loop`."""

"""Keyword and embedding search over tools, records and stored tool results."""

"""Sanitises, serialises and measures prompt content. It imports no other runtime package."""

"""Imports products and segments from CSV and xlsx files. Ambiguous input is an error and is never guessed."""

"""Signed requests that start tasks, and signed callbacks that report on them."""

"""Inbound hooks: verifies signed requests and starts their tasks."""

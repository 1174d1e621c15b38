"""Outbound callbacks: turns outbox events into signed requests."""

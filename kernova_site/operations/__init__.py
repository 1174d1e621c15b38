"""Operational tasks: heartbeats, metrics, diagnostics, key rotation, retention and erasure."""

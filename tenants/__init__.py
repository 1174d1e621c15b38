"""Organisations, their keys and secrets, staff access and the audit log."""

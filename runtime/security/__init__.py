"""SSRF protection and secret redaction."""

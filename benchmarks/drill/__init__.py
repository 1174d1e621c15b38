"""The chaos test: injects faults into a running installation, then audits it against external records."""

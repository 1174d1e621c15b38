"""Measures the CPU time and the added latency of a gateway request, beside LiteLLM's proxy."""

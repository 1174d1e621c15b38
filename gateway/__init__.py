"""The OpenAI- and Anthropic-compatible endpoints under `/v1`."""

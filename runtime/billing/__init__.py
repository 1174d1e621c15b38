"""The outcome and cost of an attempt, as reported by the provider or estimated."""

"""Estimates from the ledger what an agent's recent tasks would cost under another routing policy."""

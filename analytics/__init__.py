"""The cost ledger and the reports built from it."""

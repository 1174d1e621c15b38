"""Ledger reports, computed from the rollups plus the calls that are not rolled up yet."""

"""Enforces budgets by reserving and settling each attempt. It must not import the reports."""

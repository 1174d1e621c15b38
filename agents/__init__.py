"""Agents, their tasks and the business records they work on."""

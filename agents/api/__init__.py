"""The tenant API for agents, tasks and business records."""

"""Model routing for agents: policies, the live catalogue, cooldowns and their admin consoles."""

"""`kernova serve --demo`: a seeded tenant, which uses the simulator if no provider is configured."""

"""The router's components: candidate models, attempts, and cooldowns after failures."""

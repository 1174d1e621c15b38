"""Task execution in a worker: claiming a task and running the agent loop against the database."""

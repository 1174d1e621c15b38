"""The agent runtime: plain Python, with no Django or Celery."""

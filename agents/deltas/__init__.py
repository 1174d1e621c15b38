"""Carries a task's text from its worker to event streams. Any delta may be lost: `Task.result` is the record."""

"""Runs Python that a model wrote in the Monty sandbox. It knows nothing of tasks or the journal."""

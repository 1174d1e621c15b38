"""The tenant API for hooks, callbacks and their logs."""

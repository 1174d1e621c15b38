"""Settings, URLs and the `kernova` command."""

"""Django code that imports no tenant model: field types, database helpers, DRF conventions and admin base classes."""

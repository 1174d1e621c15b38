"""Base classes and widgets of the admin pages."""

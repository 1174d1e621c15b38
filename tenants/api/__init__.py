"""Authentication, the base views, and the endpoints for keys, secrets and organisations."""

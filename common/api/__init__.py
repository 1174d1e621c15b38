"""DRF conventions that every endpoint follows: errors, pagination, parsing and the OpenAPI schema."""

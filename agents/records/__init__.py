"""Search, serializers, tools, prompt data and import for business records."""

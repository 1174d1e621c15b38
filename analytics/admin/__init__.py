from analytics.admin import calls, consoles, misses

__all__ = ["calls", "consoles", "misses"]

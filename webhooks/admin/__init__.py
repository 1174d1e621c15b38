from webhooks.admin import callbacks, hooks

__all__ = ["callbacks", "hooks"]

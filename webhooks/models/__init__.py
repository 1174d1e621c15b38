from webhooks.models.callbacks import Callback, CallbackDelivery
from webhooks.models.hooks import HookDelivery, Receipt, Webhook

__all__ = ["Callback", "CallbackDelivery", "HookDelivery", "Receipt", "Webhook"]

"""Provider adapters: the only code that depends on a provider's wire format."""

from runtime.catalogue.schema import Api
from runtime.messages import AssistantMessage
from runtime.providers import chat, messages, responses
from runtime.providers.wire import Adapter

ADAPTERS: dict[Api, Adapter] = {"responses": responses, "messages": messages, "chat": chat}


def has_reasoning_state(message: AssistantMessage) -> bool:
    """Whether `message.native` holds reasoning that its model should get back with later requests."""
    if not (message.native and message.origin):
        return False
    # Responses also keeps the ids and phases of a reply without reasoning. The other adapters keep nothing then.
    return message.origin.api != "responses" or any(item["type"] == "reasoning" for item in message.native)

"""The errors that only the gateway raises."""

from common.errors import ApiError, InvalidField, NotFound
from runtime.text.strings import truncate_text


class FinalError(ApiError):
    """An error that a client's SDK must not retry, whatever its status: a retry would fail or be paid for again."""


class UnsupportedParameter(InvalidField):
    code = "unsupported_parameter"


class Paused(ApiError):
    status = 403
    code = "paused"

    def __init__(self) -> None:
        super().__init__("Staff have paused this organisation or agent.")


class UnknownModel(NotFound):
    code = "model_not_found"

    def __init__(self, agent_name: str) -> None:
        message = f"No agent is named '{truncate_text(agent_name, 100)}'. /v1/models lists the values of `model`."
        super().__init__(message, fields={"model": [message]})

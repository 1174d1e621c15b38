"""Describes the gateway in the OpenAPI schema. Its bodies are objects, which the providers' own references define."""

from collections.abc import Callable
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiResponse, extend_schema

from agents.lifecycle.streams import EVENT_STREAM
from common.api.schema import KeyScheme

_ERROR = OpenApiResponse(OpenApiTypes.OBJECT, "An error in the shape of the protocol.")


class GatewayKeyScheme(KeyScheme):  # type: ignore[no-untyped-call]
    target_class = "gateway.base_view.GatewayAuthentication"
    name = "gatewayKey"


def describe_operation[View: Callable[..., Any]](
    *, may_stream: bool = False, operation_id: str | None = None
) -> Callable[[View], View]:
    responses: dict[Any, Any] = {(200, "application/json"): OpenApiTypes.OBJECT}
    responses |= {(200, EVENT_STREAM): OpenApiTypes.STR} if may_stream else {}
    responses |= dict.fromkeys(("4XX", "503", "5XX"), _ERROR)
    return extend_schema(operation_id, tags=["gateway"], request=OpenApiTypes.OBJECT, responses=responses)

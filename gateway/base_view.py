"""What the gateway's views share: authentication, the request id, and errors in the client's protocol."""

import uuid
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from django.http import HttpResponse, HttpResponseBase
from rest_framework.request import Request

from agents.models import Agent
from common.api.errors import build_error_headers
from common.errors import ApiError
from common.log_context import add_log_ids
from common.responses import DeferredResponse
from gateway.errors import FinalError, UnknownModel
from gateway.protocols.error_bodies import render_anthropic_error, render_openai_error
from gateway.responding import build_json_response, convert_error
from tenants.api.auth import KeyAuthentication, get_bearer_token
from tenants.api.views import TenantView
from tenants.models import KeyScope


class GatewayAuthentication(KeyAuthentication):
    def get_token(self, request: Request) -> str | None:
        return get_bearer_token(request) or request.headers.get("X-Api-Key")


class GatewayView(TenantView):
    authentication_classes = [GatewayAuthentication]
    scopes = (KeyScope.SUBMIT,)
    # Whether errors have Anthropic's shape. None means that the request's headers decide.
    is_anthropic: ClassVar[bool | None] = False

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        self.request_id = f"req_{uuid.uuid4().hex}"
        # A call or a task adds to these until the response starts.
        self.reply_headers = {"x-request-id": self.request_id, "request-id": self.request_id}
        add_log_ids(request_id=self.request_id)
        return self._add_reply_headers(super().dispatch(*args, **kwargs))

    def validate_query(self, request: Request) -> None:
        """Ignore the query string, in which SDKs send flags such as `beta=true`."""

    def handle_exception(self, exc: Exception) -> Any:
        return self._build_error_response(convert_error(exc))

    @property
    def body_bytes(self) -> int:
        return int(self.request.META["CONTENT_LENGTH"])

    def find_agent(self, name: str) -> Agent:
        if agent := Agent.objects.filter(tenant=self.tenant, name=name).first():
            return agent
        raise UnknownModel(name)

    def defer_response(self, respond: Callable[[], Awaitable[HttpResponseBase]]) -> DeferredResponse:
        async def build_response() -> HttpResponseBase:
            try:
                response = await respond()
            except Exception as error:
                response = self._build_error_response(convert_error(error))
            return self._add_reply_headers(response)

        return DeferredResponse(build_response)

    def _add_reply_headers(self, response: HttpResponseBase) -> HttpResponseBase:
        for name, value in self.reply_headers.items():
            response[name] = value
        return response

    def _build_error_response(self, error: ApiError) -> HttpResponse:
        is_anthropic = "Anthropic-Version" in self.request.headers if self.is_anthropic is None else self.is_anthropic
        if is_anthropic:
            body = render_anthropic_error(error) | {"request_id": self.request_id}
        else:
            body = render_openai_error(error)
        response = build_json_response(body, error.status)
        for name, value in build_error_headers(error).items():
            response[name] = value
        if isinstance(error, FinalError):
            response["x-should-retry"] = "false"
        return response

"""The endpoints under `/v1`."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from django.http import HttpResponse, HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from agents.api.tasks import get_idempotency_key
from agents.models import Agent
from common.errors import NotFound
from gateway.agent_answers import follow_task
from gateway.agent_submissions import submit_agent_task
from gateway.base_view import GatewayView
from gateway.embeddings import EmbeddingsBody, respond_with_embeddings
from gateway.errors import Paused
from gateway.exchange import ClientRequest
from gateway.model_calls import ModelCall
from gateway.model_requests import build_prompt_request
from gateway.protocols.chat_reply import ChatWriter
from gateway.protocols.chat_request import ChatBody
from gateway.protocols.messages_reply import MessagesWriter
from gateway.protocols.messages_request import MessagesBody, TokenCountBody
from gateway.protocols.parsing import Json, validate_body
from gateway.protocols.responses_reply import ResponsesWriter
from gateway.protocols.responses_request import ResponsesBody
from gateway.protocols.writer import ReplyWriter
from gateway.responding import Events, build_json_response, respond_whole, respond_with_stream
from gateway.routing_context import load_routing_context
from gateway.schema import describe_operation

AGENT_PREFIX = "agent/"


class _GenerationView(GatewayView):
    body_class: ClassVar[type[ChatBody | ResponsesBody | MessagesBody]]
    writer_class: Callable[[Any], ReplyWriter]

    @describe_operation(may_stream=True)
    def post(self, request: Request) -> HttpResponseBase:
        body = validate_body(self.body_class, request.data)
        client_request = body.parse_request()
        is_task = body.model.startswith(AGENT_PREFIX)
        events = self._start_task(client_request) if is_task else self._prepare_call(client_request)
        respond = respond_with_stream if client_request.stream else respond_whole
        return self.defer_response(partial(respond, events, self.writer_class(body)))

    def _prepare_call(self, client_request: ClientRequest) -> Events:
        context = load_routing_context(self.tenant, client_request.model, client_request.user, self.request_id)
        return ModelCall(client_request, context, self.reply_headers, self.body_bytes).iterate_events()

    def _start_task(self, client_request: ClientRequest) -> Events:
        agent = self.find_agent(client_request.model.removeprefix(AGENT_PREFIX))
        if agent.paused or self.tenant.paused:
            raise Paused
        idempotency_key = get_idempotency_key(self.request)
        is_retry = self.request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        task = submit_agent_task(client_request, agent, self.key, idempotency_key, is_retry=is_retry)
        self.reply_headers["x-kernova-task-id"] = str(task.pk)
        # With an idempotency key the client can reconnect to the task, so a disconnect does not cancel it.
        return follow_task(task, client_request, self.reply_headers, None if idempotency_key else self.actor)


class ChatCompletionsView(_GenerationView):
    """OpenAI's Chat Completions API. `model` is an agent's name, or `agent/NAME` to run that agent as a task."""

    body_class, writer_class = ChatBody, ChatWriter


class ResponsesView(_GenerationView):
    """OpenAI's Responses API. `model` is an agent's name, or `agent/NAME` to run that agent as a task."""

    body_class, writer_class = ResponsesBody, ResponsesWriter


class MessagesView(_GenerationView):
    """Anthropic's Messages API. `model` is an agent's name, or `agent/NAME` to run that agent as a task."""

    body_class, writer_class, is_anthropic = MessagesBody, MessagesWriter, True


class _TokenCountView(GatewayView):
    body_class: ClassVar[type[ResponsesBody | TokenCountBody]]
    constant_fields: ClassVar[Json] = {}

    @describe_operation()
    def post(self, request: Request) -> HttpResponse:
        client_request = validate_body(self.body_class, request.data).parse_request()
        context = load_routing_context(
            self.tenant, client_request.model.removeprefix(AGENT_PREFIX), "", self.request_id
        )
        model_request = build_prompt_request(client_request, context)
        token_count = model_request.input_tokens + model_request.pdf_tokens
        return build_json_response(self.constant_fields | {"input_tokens": token_count})


class MessagesTokenCountView(_TokenCountView):
    """Estimates the input tokens of a Messages request. No provider is called."""

    body_class, is_anthropic = TokenCountBody, True


class ResponsesTokenCountView(_TokenCountView):
    """Estimates the input tokens of a Responses request. No provider is called."""

    body_class, constant_fields = ResponsesBody, {"object": "response.input_tokens"}


class EmbeddingsView(GatewayView):
    """OpenAI's embeddings API. `model` is the name of the agent that is charged."""

    @describe_operation()
    def post(self, request: Request) -> HttpResponseBase:
        body = validate_body(EmbeddingsBody, request.data)
        context = load_routing_context(self.tenant, body.model, body.user, self.request_id)
        return self.defer_response(partial(respond_with_embeddings, body, context, self.body_bytes))


class ModelListView(GatewayView):
    """The values of `model`, on one page that has the fields of both OpenAI's and Anthropic's list."""

    is_anthropic = None

    @describe_operation(operation_id="gateway_models_list")
    def get(self, request: Request) -> HttpResponse:
        agents = Agent.objects.filter(tenant=self.tenant).only("name", "created_at").order_by("name")
        models = [_render_model(prefix + agent.name, agent) for agent in agents for prefix in ("", AGENT_PREFIX)]
        first_id, last_id = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        page = {"has_more": False, "first_id": first_id, "last_id": last_id}
        return build_json_response({"object": "list", "data": models} | page)


class ModelView(GatewayView):
    """One entry of the model list."""

    is_anthropic = None

    @describe_operation()
    def get(self, request: Request, model: str) -> HttpResponse:
        return build_json_response(_render_model(model, self.find_agent(model.removeprefix(AGENT_PREFIX))))


@extend_schema(exclude=True)
class UnknownPathView(GatewayView):
    is_anthropic = None

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        raise NotFound("There is no such path. The base URL ends in /v1 for OpenAI's SDK, but not for Anthropic's.")


def _render_model(model: str, agent: Agent) -> Json:
    openai_fields = {"object": "model", "created": int(agent.created_at.timestamp()), "owned_by": "kernova"}
    anthropic_fields = {"type": "model", "display_name": model, "created_at": agent.created_at, "lifecycle": "active"}
    return {"id": model} | openai_fields | anthropic_fields

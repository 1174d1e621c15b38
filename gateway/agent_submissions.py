"""Submits the task for a request whose model is `agent/NAME`."""

import json
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile

from django.utils import timezone
from rest_framework.exceptions import ValidationError

from agents.api.output_fields import OutputSchemaField
from agents.api.submissions import MAX_IMAGES
from agents.lifecycle.submission import MAX_GOAL_CHARACTERS, Submission, submit_task
from agents.models import Agent, Task
from agents.models.tasks import GATEWAY_SOURCE
from common.errors import InvalidField
from gateway.errors import FinalError, UnsupportedParameter
from gateway.exchange import ClientRequest
from gateway.protocols.parsing import Json
from runtime.messages import AssistantMessage, Message, UserMessage
from tenants.models import ApiKey

# Longer than the timeouts of the official SDKs, over all their attempts.
_RETRY_WINDOW = timedelta(hours=1)


def submit_agent_task(
    client_request: ClientRequest, agent: Agent, key: ApiKey, idempotency_key: str, *, is_retry: bool
) -> Task:
    """`is_retry` means that the client's SDK has sent this request before, by itself."""
    assert key.tenant
    submission = _build_submission(client_request, agent)
    if is_retry and not idempotency_key:
        _refuse_repeated_run(submission, key)
    return submit_task(key.tenant, submission, source=GATEWAY_SOURCE, key=key, idempotency_key=idempotency_key)


def _build_submission(client_request: ClientRequest, agent: Agent) -> Submission:
    prompt = client_request.prompt
    for name, value in {"tools": client_request.tools, "stop": client_request.parameters.stop}.items():
        if value:
            raise UnsupportedParameter(name, f"Not supported with `agent/NAME`. Use the model '{agent.name}'.")
    messages = prompt.build_messages(agent.tenant_id, documents={})
    if not isinstance(messages[-1], UserMessage):
        raise InvalidField(prompt.field_name, "With `agent/NAME`, must end with a user message.")
    goal_length = len(list(takewhile(lambda message: message.role == "user", reversed(messages))))
    goal_messages = [message for message in messages[-goal_length:] if isinstance(message, UserMessage)]
    goal = "\n\n".join(message.text for message in goal_messages if message.text.strip())
    images = [image.url for message in goal_messages for image in message.images]
    if not (goal or images or prompt.files):
        raise InvalidField(prompt.field_name, "The last user message is empty.")
    if len(goal) > MAX_GOAL_CHARACTERS or len(images) > MAX_IMAGES:
        cause = f"The last user message must have at most {MAX_GOAL_CHARACTERS:,} characters and {MAX_IMAGES} images."
        raise InvalidField(prompt.field_name, cause)
    # The agent's own instructions stay the system prompt, so the client's have the authority of a user.
    instructions = [UserMessage("\n\n".join(prompt.layers))] if prompt.layers else []
    return Submission(
        goal or "(See the attachments.)",
        agent,
        images=images,
        files=prompt.files,
        user=client_request.user,
        output_schema=_parse_output_schema(client_request),
        history=(*instructions, *map(_remove_state, messages[:-goal_length])),
    )


def _remove_state(message: Message) -> Message:
    """Reasoning state is valid only after the prompt for which it was written."""
    return (
        replace(message, origin=None, native=None, reasoning_tokens=0)
        if isinstance(message, AssistantMessage)
        else message
    )


def _parse_output_schema(client_request: ClientRequest) -> Json | None:
    if not (response_format := client_request.parameters.response_format):
        return None
    try:
        schema: Json = OutputSchemaField().run_validation(json.loads(response_format.schema or '{"type": "object"}'))
    except ValidationError as error:
        raise ValidationError({"schema": error.detail}) from None
    return schema


def _refuse_repeated_run(submission: Submission, key: ApiKey) -> None:
    """The earlier request may have timed out after its task had made writes, which a second task would repeat."""
    recent_tasks = Task.objects.filter(tenant=key.tenant_id, created_at__gt=timezone.now() - _RETRY_WINDOW, key=key)
    same_tasks = recent_tasks.filter(
        source=GATEWAY_SOURCE, agent=submission.agent, user=submission.user, goal=submission.goal
    )
    if task_id := same_tasks.values_list("pk", flat=True).first():
        message = f"This automatic retry was refused, because task {task_id} has already run for the same message."
        raise FinalError(message, code="already_run", status=409)

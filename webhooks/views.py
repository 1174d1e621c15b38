"""The public endpoint of a hook. The signature is its only credential."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from common.api.errors import build_error_response, to_api_error
from common.errors import Unavailable
from webhooks.inbound.intake import MAX_BODY_BYTES, HookRequest, HookResponse, MethodNotAllowed, receive_request

# A body is read into memory before it is authenticated, so concurrent large bodies are limited. The web server buffers
# the others on disk.
LARGE_BODY_BYTES = 1024 * 1024
MAX_CONCURRENT_LARGE_BODIES = 4
# Below GitHub's response timeout of ten seconds.
LARGE_BODY_SLOT_TIMEOUT_SECONDS = 5

_large_body_slots = threading.BoundedSemaphore(MAX_CONCURRENT_LARGE_BODIES)


@contextmanager
def _read_body(request: HttpRequest) -> Iterator[bytes]:
    first_chunk = request.read(LARGE_BODY_BYTES + 1)
    if len(first_chunk) <= LARGE_BODY_BYTES:
        yield first_chunk
        return
    if not _large_body_slots.acquire(timeout=LARGE_BODY_SLOT_TIMEOUT_SECONDS):
        raise Unavailable(
            "Too many large bodies are arriving at once. Try again shortly.",
            retry_after=LARGE_BODY_SLOT_TIMEOUT_SECONDS,
        )
    try:
        yield first_chunk + request.read(MAX_BODY_BYTES - LARGE_BODY_BYTES)
    finally:
        _large_body_slots.release()


@csrf_exempt
def handle_hook_request(request: HttpRequest, tenant_slug: str, name: str) -> HttpResponse:
    try:
        with _read_body(request) as body:
            hook_request = HookRequest(request.method or "", request.headers, request.content_type or "", body)
            hook_response = receive_request(tenant_slug, name, hook_request)
    except Exception as error:
        if (api_error := to_api_error(error)) is None:
            raise
        response = build_error_response(api_error)
        if isinstance(api_error, MethodNotAllowed):
            response["Allow"] = api_error.allowed_method
        return response
    return _build_response(hook_response)


def _build_response(hook_response: HookResponse) -> HttpResponse:
    if hook_response.is_empty:
        return HttpResponse(content_type="text/plain")
    if hook_response.challenge:
        return JsonResponse({"challenge": hook_response.challenge})
    headers = (
        {"webhook-challenge-response": hook_response.challenge_signature} if hook_response.challenge_signature else {}
    )
    body = {"task_id": hook_response.task_id, "duplicate": hook_response.duplicate}
    return JsonResponse(body, status=202 if hook_response.task_id else 200, headers=headers)

import hashlib
import hmac
import json
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import standardwebhooks
from django.test import Client
from django.utils import timezone

from agents.models import OutboxEvent
from webhooks.models import CallbackDelivery
from webhooks.outbound.dispatcher import CallbackDispatcher

SECRET = "It's a Secret to Everybody"
EVENT_BODY = b'{ "action" :"opened",\n\t"issue": {"title": "Caf\xc3\xa9 page is down"} }'
FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"


def create_resource(api, collection, **fields):
    response = api.post(f"/api/v1/{collection}", fields)
    assert response.status_code == 201, response.json()
    return response.json()


def make_hook(api, **fields):
    return create_resource(api, "webhooks", **{"name": "github", "secret": SECRET} | fields)


def build_github_headers(body, secret=SECRET, **overrides):
    """Return GitHub's headers for `body`, with a new delivery id. An override of None omits that header."""
    headers = {
        "X-GitHub-Event": overrides.get("event", "issues"),
        "X-GitHub-Delivery": overrides.get("id", str(uuid.uuid4())),
        "X-Hub-Signature-256": overrides.get(
            "signature", "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
        ),
    }
    return {name: value for name, value in headers.items() if value is not None}


def post_to_hook(hook, body, headers, content_type="application/json", method="POST"):
    return Client(enforce_csrf_checks=True).generic(method, hook["path"], body, content_type, headers=headers)


def deliver_event(hook, body=EVENT_BODY, content_type="application/json", method="POST", **overrides):
    return post_to_hook(hook, body, build_github_headers(body, **overrides), content_type, method)


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def emit_event(tenant, event="task.completed", **data):
    OutboxEvent.objects.create(tenant=tenant, type=event, data={"task_id": str(uuid.uuid4()), **data})


def make_dispatcher():
    return CallbackDispatcher(threading.Event())


def send_due_deliveries():
    """Send the due deliveries with a new dispatcher, and wait for the attempts to finish."""
    dispatcher = make_dispatcher()
    dispatcher.deliver_callbacks()
    dispatcher.join(30)


def make_retries_due():
    CallbackDelivery.objects.exclude(next_attempt_at=None).update(next_attempt_at=timezone.now())


@dataclass
class ReceivedRequest:
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def verify_signature(self, secret):
        return standardwebhooks.Webhook(secret).verify(self.body, self.headers)


class Receiver(ThreadingHTTPServer):
    """A tenant's callback endpoint. It responds with each of `replies`, then with 204, while `unblocked` is set."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/events"
        self.received, self.replies, self.unblocked = [], [], threading.Event()
        self.unblocked.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.unblocked.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append(ReceivedRequest(dict(self.headers), body))
        self.server.unblocked.wait(60)
        status, headers = self.server.replies.pop(0) if self.server.replies else (204, {})
        if status is None:
            return
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass

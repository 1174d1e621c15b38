"""Hooks and callbacks through real `kernova serve` processes."""

import json

import httpx2

from agents.models import Task
from runtime.simulator import Call
from runtime.simulator.steps import calls
from tests.service.webhooks.helpers import SECRET, build_github_headers, create_resource, make_retries_due
from tests.waiting import wait_until
from webhooks.inbound.intake import MAX_BODY_BYTES
from webhooks.models import CallbackDelivery, HookDelivery

# Matches no known token pattern, so it is masked only because it is a stored secret.
CANARY_SECRET = "planted-4fd1c07a9be2"
EVENT_BODY = json.dumps({"action": "opened", "issue": {"title": f"Checkout fails with {CANARY_SECRET}"}}).encode()


def start_server(kernova, receiver):
    return kernova("serve", "--port", "0", KERNOVA_ALLOW_PRIVATE_HOSTS=receiver.host).wait_until_ready()


def send_event(server, hook, body=EVENT_BODY, **overrides):
    headers = build_github_headers(body, **overrides) | {"Content-Type": "application/json"}
    return httpx2.post(server.url + hook["path"], content=body, headers=headers, timeout=60, trust_env=False)


def respond_with_secret(conversation):
    """Delegate to two agents, and repeat the secret in every reply."""
    for name in ("researcher", "writer"):
        if f"You are the {name}." in conversation.system:
            return f"The {name} saw {CANARY_SECRET}."
    if "The writer saw" in conversation.text and "The researcher saw" in conversation.text:
        return f"Both have reported on {CANARY_SECRET}."
    return calls(
        *(
            Call("agent_spawn", {"agent": name, "goal": f"Look at {CANARY_SECRET}."})
            for name in ("researcher", "writer")
        )
    )


def test_a_github_event_is_delegated_and_its_result_called_back_without_leaking_a_key(
    kernova, simulator, receiver, api, admin_client
):
    simulator.responder = respond_with_secret
    server = start_server(kernova, receiver)
    client = server.create_client(api.token)

    def register(collection, **fields):
        return client.post(f"/api/v1/{collection}", json=fields).raise_for_status().json()

    register("secrets", name="checkout", value=CANARY_SECRET)
    for name in ("researcher", "writer"):
        register("agents", name=name, instructions=f"You are the {name}.")
    hook, callback = register("webhooks", name="github", secret=SECRET), register("callbacks", url=receiver.url)
    assert send_event(server, hook, b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert send_event(server, hook, secret="wrong", event=CANARY_SECRET, id=CANARY_SECRET).status_code == 401
    task_id = send_event(server, hook).json()["task_id"]

    wait_until(lambda: CallbackDelivery.objects.filter(status="delivered").exists(), timeout_seconds=60)
    [request] = receiver.received
    event = request.verify_signature(callback["secret"])
    assert (event["type"], event["data"]["task_id"]) == ("task.completed", task_id)
    assert event["data"]["result"].startswith("Both have reported on")
    children = client.get(f"/api/v1/tasks/{task_id}/children").json()["results"]
    assert [child["status"] for child in children] == ["completed", "completed"]
    assert CANARY_SECRET in simulator.requests[0].conversation.text

    ids = [task_id, *(child["id"] for child in children)]
    paths = [f"tasks/{related_id}{part}" for related_id in ids for part in ("", "/trajectory", "/events", "/children")]
    paths += ["tasks", "secrets", "webhooks", "callbacks"]
    paths += [f"webhooks/{hook['id']}/deliveries", f"callbacks/{callback['id']}/deliveries"]
    pages = ["agents/task/", "tenants/auditentry/", "webhooks/hookdelivery/", "webhooks/callbackdelivery/"]
    pages += [f"agents/task/{related_id}/change/" for related_id in ids]
    for model in (HookDelivery, CallbackDelivery):
        pages += [f"webhooks/{model._meta.model_name}/{row.pk}/change/" for row in model.objects.all()]
    cookie = {"Cookie": f"sessionid={admin_client.cookies['sessionid'].value}"}
    outputs = {path: client.get(f"/api/v1/{path}").raise_for_status().text for path in paths}
    outputs |= {page: client.get(f"/admin/{page}", headers=cookie).raise_for_status().text for page in pages}
    outputs |= {"callback": request.body.decode(), "log": server.output}
    keys = [CANARY_SECRET, "Secret to Everybody", callback["secret"], simulator.requests[0].key]
    assert [(source, key) for source, text in outputs.items() for key in keys if key in text] == []


def test_receipts_and_pending_callbacks_survive_a_restart(kernova, receiver, api, hook):
    callback = create_resource(api, "callbacks", url=receiver.url)
    receiver.replies = [(503, {"Retry-After": "900"})]
    server = start_server(kernova, receiver)
    task_id = send_event(server, hook, id="one").json()["task_id"]
    wait_until(lambda: CallbackDelivery.objects.filter(failures=1).exists(), timeout_seconds=60)
    server.kill()
    make_retries_due()

    server = start_server(kernova, receiver)
    assert send_event(server, hook, id="one").json() == {"task_id": task_id, "duplicate": True}
    wait_until(lambda: CallbackDelivery.objects.filter(status="delivered").exists())
    assert [request.verify_signature(callback["secret"])["data"]["task_id"] for request in receiver.received] == [
        task_id
    ] * 2
    assert Task.objects.count() == 1

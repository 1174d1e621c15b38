"""A callback cannot bypass the access limits of a key with a tool policy."""

import pytest

from tests.service.factories import create_api_client
from tests.service.tools.helpers import run_scripted_task
from tests.service.webhooks.helpers import create_resource
from webhooks.models import CallbackDelivery
from webhooks.outbound.queue import enqueue_outbox_events

# Nothing is sent: the tests stop at the delivery queue.
CALLBACK_URL = "http://127.0.0.1:9/events"


@pytest.fixture
def restricted_api(tenant, settings):
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = ["127.0.0.1:9"]
    return create_api_client(tenant, tool_policy={"allow": []})


def list_reported_task_ids(callback):
    return {str(delivery.task_id) for delivery in CallbackDelivery.objects.filter(callback=callback["id"])}


def test_a_callback_reports_only_the_tasks_that_its_key_can_access(api, restricted_api, simulator):
    open_callback, restricted_callback = (
        create_resource(client, "callbacks", url=CALLBACK_URL) for client in (api, restricted_api)
    )
    foreign_task, own_task = (run_scripted_task(client, simulator) for client in (api, restricted_api))

    enqueue_outbox_events()

    assert list_reported_task_ids(restricted_callback) == {own_task["id"]}
    assert list_reported_task_ids(open_callback) == {own_task["id"], foreign_task["id"]}


def test_another_policys_callback_cannot_be_read_or_redirected(api, restricted_api):
    path = f"/api/v1/callbacks/{create_resource(api, 'callbacks', url=CALLBACK_URL)['id']}"

    responses = [
        restricted_api.patch(path, {"url": CALLBACK_URL}),
        restricted_api.get(f"{path}/deliveries"),
        restricted_api.delete(path),
    ]

    assert [response.status_code for response in responses] == [404] * 3
    assert restricted_api.get("/api/v1/callbacks").json()["results"] == []


def test_the_limit_counts_the_callbacks_of_every_key(api, restricted_api, monkeypatch):
    monkeypatch.setattr("webhooks.api.callbacks.MAX_CALLBACKS", 1)
    create_resource(api, "callbacks", url=CALLBACK_URL)

    assert restricted_api.post("/api/v1/callbacks", {"url": CALLBACK_URL}).status_code == 409

import socket
import threading
import time
from datetime import timedelta
from email.utils import formatdate

import pytest
import standardwebhooks
from django.db import connection
from django.utils import timezone

from agents.models import OutboxEvent
from runtime.simulator import Call, Fail
from tenants.models import AuditEntry
from tests.service.engine import run_task
from tests.service.factories import ProductFactory
from tests.service.webhooks.helpers import (
    create_resource,
    emit_event,
    get_status_and_code,
    make_dispatcher,
    make_retries_due,
    send_due_deliveries,
)
from tests.waiting import wait_until
from webhooks.api.callbacks import MAX_CALLBACKS
from webhooks.models import Callback, CallbackDelivery
from webhooks.outbound import dispatcher, queue, sending
from webhooks.signing_secrets import generate_secret


def list_deliveries(api, callback, query=""):
    return api.get(f"/api/v1/callbacks/{callback['id']}/deliveries{query}").json()["results"]


def resend_delivery(api, callback, delivery_id):
    return api.post(f"/api/v1/callbacks/{callback['id']}/deliveries/{delivery_id}/resend")


def get_seconds_to_next_attempt():
    return (CallbackDelivery.objects.get().next_attempt_at - timezone.now()).total_seconds()


def test_a_result_arrives_signed_with_a_secret_that_is_shown_once(simulator, api, receiver, callback):
    simulator.script("Fertig ✓")
    task = run_task(api)
    send_due_deliveries()
    [request] = receiver.received
    event = request.verify_signature(callback["secret"])
    assert (event["type"], event["data"]["task_id"], event["data"]["result"]) == (
        "task.completed",
        task["id"],
        "Fertig ✓",
    )
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        request.verify_signature(generate_secret())
    [entry] = list_deliveries(api, callback)
    assert (entry["id"], entry["status"], entry["task_id"]) == (request.headers["webhook-id"], "delivered", task["id"])
    assert callback["secret"] not in str([api.get("/api/v1/callbacks").json(), *AuditEntry.objects.values()])


def test_failures_approvals_and_budget_warnings_are_reported(simulator, api, tenant, receiver, callback):
    simulator.script(Call("product_delete", {"id": ProductFactory(tenant=tenant).pk}))
    run_task(api, "Delete the product.")
    simulator.responder = lambda _: Fail("content_filter")
    run_task(api)
    emit_event(tenant, "budget.threshold", task_id=None)
    send_due_deliveries()
    types = sorted(request.verify_signature(callback["secret"])["type"] for request in receiver.received)
    assert types == ["approval.needed", "budget.threshold", "task.failed"]


def test_a_supplied_secret_is_used_and_never_echoed(receiver, api, tenant):
    secret = generate_secret().rstrip("=")
    assert "secret" not in create_resource(api, "callbacks", url=receiver.url, secret=secret)
    emit_event(tenant)
    send_due_deliveries()
    assert receiver.received[0].verify_signature(secret)["type"] == "task.completed"


def test_a_callback_gets_only_its_subscribed_events_and_the_outbox_is_emptied(receiver, api, tenant, other_tenant):
    choices = [{}, {"include_children": True}, {"events": ["task.failed"]}, {"enabled": False}]
    callbacks = [create_resource(api, "callbacks", url=receiver.url, **fields) for fields in choices]
    emit_event(tenant)
    emit_event(tenant, "task.failed")
    emit_event(tenant, parent="a task")
    emit_event(other_tenant)
    send_due_deliveries()
    assert [len(list_deliveries(api, callback)) for callback in callbacks] == [2, 3, 1, 0]
    assert (len(receiver.received), OutboxEvent.objects.count()) == (6, 0)


def test_retries_back_off_until_exhausted_and_a_resend_resets_them(api, tenant, receiver, callback):
    receiver.replies = [(500, {})] * (len(queue.RETRY_DELAYS_SECONDS) + 2)
    emit_event(tenant)
    for seconds in queue.RETRY_DELAYS_SECONDS:
        started_at = timezone.now()
        send_due_deliveries()
        assert CallbackDelivery.objects.get().next_attempt_at >= started_at + timedelta(seconds=seconds)
        assert get_seconds_to_next_attempt() <= seconds * 1.2
        make_retries_due()
    send_due_deliveries()
    [entry] = list_deliveries(api, callback, "?status=failed")
    assert [attempt["error"] for attempt in entry["attempts"]] == ["the server answered 500"] * 12
    assert (
        resend_delivery(api, callback, entry["id"]).status_code,
        list_deliveries(api, callback, "?status=failed"),
    ) == (202, [])
    send_due_deliveries()
    make_retries_due()
    send_due_deliveries()
    assert (list_deliveries(api, callback)[0]["status"], len(receiver.received)) == ("delivered", 14)
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.received}) == 1


@pytest.mark.parametrize(
    ("retry_after", "seconds"),
    [("900", 900), ("900.5", 900), (None, 3_600), ("9" * 5_000, 86_400)],
    ids=["integer", "decimal", "date", "oversized"],
)
def test_retry_after_is_honoured_up_to_a_day(tenant, receiver, callback, retry_after, seconds):
    receiver.replies = [(429, {"Retry-After": retry_after or formatdate(time.time() + seconds, usegmt=True)})]
    emit_event(tenant)
    send_due_deliveries()
    send_due_deliveries()
    assert (len(receiver.received), get_seconds_to_next_attempt()) == (1, pytest.approx(seconds, abs=60))


def test_a_410_response_disables_the_callback(api, tenant, receiver, callback):
    receiver.replies = [(410, {})]
    emit_event(tenant)
    send_due_deliveries()
    [entry] = list_deliveries(api, callback)
    assert (entry["status"], Callback.objects.get().enabled) == ("failed", False)
    assert get_status_and_code(resend_delivery(api, callback, entry["id"])) == (409, "callback_disabled")


@pytest.mark.parametrize("fault", ["redirect", "bad redirect", "disconnect", "timeout"])
def test_a_faulty_endpoint_is_logged_and_tried_again(
    api, tenant, receiver, start_receiver, callback, monkeypatch, fault
):
    redirect_target = start_receiver()
    receiver.replies = {
        "redirect": [(307, {"Location": redirect_target.url})],
        "bad redirect": [(307, {"Location": "http://xn--/"})],
    }.get(fault, [(None, {})])
    if fault == "timeout":
        monkeypatch.setattr(sending, "TIMEOUT_SECONDS", 0.2)
        receiver.unblocked.clear()
    emit_event(tenant)
    send_due_deliveries()
    [entry] = list_deliveries(api, callback)
    cause = {"disconnect": "broke off", "timeout": "in time"}.get(fault, "redirect")
    assert (entry["status"], redirect_target.received) == ("pending", [])
    assert cause in entry["attempts"][0]["error"]


def test_a_private_address_is_refused_when_registering_and_when_sending(api, tenant, receiver, callback, settings):
    settings.KERNOVA_ALLOW_PRIVATE_HOSTS = []
    assert "not a public address" in api.post("/api/v1/callbacks", {"url": receiver.url}).json()["error"]["message"]
    emit_event(tenant)
    send_due_deliveries()
    assert "not a public address" in list_deliveries(api, callback)[0]["attempts"][0]["error"]
    assert receiver.received == []


def test_a_name_that_resolves_to_a_private_address_is_not_called(api, tenant, receiver, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *args, **kwargs: resolve(host.replace("shop.test", "127.0.0.1"), *args, **kwargs),
    )
    callback = create_resource(api, "callbacks", url=f"http://shop.test:{receiver.server_port}/")
    emit_event(tenant)
    send_due_deliveries()
    assert "not a public address" in list_deliveries(api, callback)[0]["attempts"][0]["error"]
    assert receiver.received == []


def test_several_workers_send_each_event_once(run_in_background, tenant, receiver, callback):
    for _ in range(40):
        emit_event(tenant)
    barrier = threading.Barrier(4)

    def run_worker():
        barrier.wait()
        send_due_deliveries()

    for worker in [run_in_background(run_worker) for _ in range(4)]:
        worker.result()
    assert len(receiver.received) == len({request.json["data"]["task_id"] for request in receiver.received}) == 40


def test_a_dead_workers_attempt_is_retried_and_its_late_result_ignored(api, tenant, receiver, callback):
    emit_event(tenant)
    queue.enqueue_outbox_events()
    abandoned = queue.claim_delivery(callback["id"])
    send_due_deliveries()
    assert receiver.received == []
    assert get_status_and_code(resend_delivery(api, callback, abandoned.pk)) == (409, "delivery_in_flight")
    make_retries_due()
    send_due_deliveries()
    queue.record_attempt(abandoned, sending.DeliveryAttempt(timezone.now().isoformat(), 1, 500, "late"))
    assert (len(receiver.received), list_deliveries(api, callback)[0]["status"]) == (1, "delivered")


def test_a_slow_endpoint_with_a_backlog_delays_no_other(
    tenant, other_tenant, other_api, receiver, start_receiver, callback, monkeypatch
):
    monkeypatch.setattr(dispatcher, "_SOFT_THREAD_LIMIT", dispatcher.MAX_THREADS_PER_CALLBACK)
    fast_receiver, worker = start_receiver(), make_dispatcher()
    create_resource(other_api, "callbacks", url=fast_receiver.url)
    receiver.unblocked.clear()
    for _ in range(20):
        emit_event(tenant)
    worker.deliver_callbacks()
    emit_event(other_tenant)
    worker.deliver_callbacks()
    wait_until(
        lambda: fast_receiver.received and len(receiver.received) == dispatcher.MAX_THREADS_PER_CALLBACK,
        timeout_seconds=10,
    )
    receiver.unblocked.set()
    worker.join(30)
    assert len(receiver.received) == 20


def test_no_connection_or_transaction_is_held_while_sending(tenant, receiver, callback, monkeypatch):
    connection_states = []

    def send_and_record(delivery):
        pooled = connection.vendor == "postgresql" and connection.connection is not None
        connection_states.append(pooled or connection.in_atomic_block)
        return sending.send_delivery(delivery)

    monkeypatch.setattr(dispatcher, "send_delivery", send_and_record)
    for _ in range(10):
        emit_event(tenant)
    send_due_deliveries()
    assert connection_states == [False] * 10


def test_an_idle_worker_makes_two_queries(callback, django_assert_num_queries):
    with django_assert_num_queries(2):
        send_due_deliveries()


def test_pruning_keeps_recent_and_pending_deliveries(tenant, receiver, callback):
    receiver.replies = [(503, {"Retry-After": "900"})]
    emit_event(tenant)
    emit_event(tenant)
    send_due_deliveries()
    cutoff = timezone.now()
    emit_event(tenant)
    send_due_deliveries()
    assert queue.prune_deliveries(cutoff) == 1
    assert sorted(CallbackDelivery.objects.values_list("status", flat=True)) == ["delivered", "pending"]


@pytest.mark.parametrize(
    "fields",
    [
        *({"url": url} for url in ["", "example.com", "ftp://example.com", "https://a:b@example.com", "http://[", 7]),
        *({"events": events} for events in [[], ["task.started"], "task.failed", [{}]]),
        *({"secret": secret} for secret in ["", "whsec_", "whsec_YQ==", "a long passphrase, not base64", "é" * 40]),
    ],
)
def test_a_bad_setting_is_named(api, fields):
    response = api.post("/api/v1/callbacks", {"url": "https://example.com/"} | fields)
    assert list(response.json()["error"]["fields"]) == list(fields)


def test_an_organisation_has_a_limited_number_of_callbacks(api):
    responses = [api.post("/api/v1/callbacks", {"url": "https://example.com/"}) for _ in range(MAX_CALLBACKS + 1)]
    assert (responses[-2].status_code, get_status_and_code(responses[-1])) == (201, (409, "too_many_callbacks"))


def test_a_log_belongs_to_one_organisation(api, other_api, tenant, receiver, callback):
    emit_event(tenant)
    send_due_deliveries()
    delivery_id, own_callback = (
        list_deliveries(api, callback)[0]["id"],
        create_resource(other_api, "callbacks", url=receiver.url),
    )
    assert other_api.get(f"/api/v1/callbacks/{callback['id']}/deliveries").status_code == 404
    for target_callback, target_id in [
        (callback, delivery_id),
        (own_callback, delivery_id),
        (own_callback, "nonsense"),
    ]:
        assert resend_delivery(other_api, target_callback, target_id).status_code == 404

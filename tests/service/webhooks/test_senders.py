"""Svix, Stripe and Slack: their signatures, handshakes and retries, and the filter on event names."""

import hmac
import json
import time
from urllib.parse import urlencode

import pytest
import standardwebhooks

from agents.models import Task
from tests.service.webhooks.helpers import (
    FORM_CONTENT_TYPE,
    SECRET,
    deliver_event,
    get_status_and_code,
    make_hook,
    post_to_hook,
)
from tests.service.webhooks.test_admin import replay_all
from tests.service.webhooks.test_inbound import build_standard_headers, list_deliveries
from webhooks.models import Webhook
from webhooks.signing_secrets import generate_secret

STANDARD_SECRET = generate_secret()
NO_TASK = {"task_id": None, "duplicate": False}


def sign_svix(body, age=0, message_id="msg_1"):
    headers = build_standard_headers(STANDARD_SECRET, body, message_id, age)
    return {name.replace("webhook-", "svix-"): value for name, value in headers.items()}


def sign_stripe(body, age=0):
    timestamp = int(time.time()) - age
    signature = hmac.digest(STANDARD_SECRET.encode(), b"%d.%s" % (timestamp, body), "sha256").hex()
    # While a secret is being rotated, Stripe sends a signature for each one.
    return {"Stripe-Signature": f"t={timestamp},v1={'0' * 64},v1={signature},v0={'1' * 64}"}


def sign_slack(body, age=0):
    timestamp = int(time.time()) - age
    signature = hmac.digest(STANDARD_SECRET.encode(), b"v0:%d:%s" % (timestamp, body), "sha256").hex()
    return {"X-Slack-Request-Timestamp": str(timestamp), "X-Slack-Signature": f"v0={signature}"}


def make_signed_hook(api, algorithm, **fields):
    return make_hook(api, secret=STANDARD_SECRET, signature_algorithm=algorithm, **fields)


SVIX_EVENT = b'{"type": "user.created"}'
STRIPE_EVENT = b'{"id": "evt_1", "type": "invoice.paid", "pending_webhooks": 2}'
SLACK_EVENT = b'{"type": "event_callback", "event_id": "Ev1", "event": {"type": "app_mention"}}'
for_each_sender = pytest.mark.parametrize(
    ("algorithm", "sign", "body", "event"),
    [
        ("standard-webhooks", sign_svix, SVIX_EVENT, "user.created"),
        ("stripe", sign_stripe, STRIPE_EVENT, "invoice.paid"),
        ("slack", sign_slack, SLACK_EVENT, "app_mention"),
    ],
    ids=["svix", "stripe", "slack"],
)


@for_each_sender
def test_a_signature_is_valid_only_for_its_body_and_for_five_minutes(api, algorithm, sign, body, event):
    hook = make_signed_hook(api, algorithm)
    invalid_headers = [{}, sign(body, age=310), sign(body, age=-310), sign(body + b" ")]
    assert {get_status_and_code(post_to_hook(hook, body, headers)) for headers in invalid_headers} == {
        (401, "invalid_signature")
    }
    assert post_to_hook(hook, body, sign(body, age=280)).status_code == 202
    assert Task.objects.get().input.attachment.startswith(f"Event: {event}\n")


@for_each_sender
def test_a_malformed_header_is_401(api, algorithm, sign, body, event):
    hook, headers = make_signed_hook(api, algorithm), sign(body)
    for name in headers:
        for value in ["", "é", "t=,v1=", "t=²,v1=é", "9" * 5_000, "t=" + "9" * 5_000, "=,=", "nan"]:
            assert post_to_hook(hook, body, headers | {name: value}).status_code == 401


@for_each_sender
def test_a_retry_or_a_replay_gets_the_first_task(api, algorithm, sign, body, event):
    hook = make_signed_hook(api, algorithm)
    first = post_to_hook(hook, body, sign(body, age=60)).json()["task_id"]
    retry_body = body + b" "
    unsigned_ids = {"webhook-id": "forged", "X-GitHub-Delivery": "forged"}
    for response in [
        post_to_hook(hook, retry_body, sign(retry_body)),
        post_to_hook(hook, body, sign(body) | unsigned_ids),
    ]:
        assert response.json() == {"task_id": first, "duplicate": True}


@for_each_sender
def test_the_filter_reads_each_senders_event_name(api, algorithm, sign, body, event):
    hook = make_signed_hook(api, algorithm, events=["other"])
    assert post_to_hook(hook, body, sign(body) | {"X-GitHub-Event": "other"}).json() == NO_TASK
    api.patch(f"/api/v1/webhooks/{hook['id']}", {"events": [event]})
    assert post_to_hook(hook, body, sign(body)).status_code == 202


@pytest.mark.parametrize(
    ("header", "sign"),
    [("svix-signature", sign_svix), ("Stripe-Signature", sign_stripe), ("X-Slack-Signature", sign_slack)],
)
def test_a_senders_signature_header_selects_its_scheme(api, header, sign):
    hook = make_hook(api, secret=STANDARD_SECRET, signature_header=header)
    assert post_to_hook(hook, b"{}", sign(b"{}")).status_code == 202


def test_distinct_events_start_distinct_tasks(api):
    hook = make_signed_hook(api, "stripe")
    for body in [STRIPE_EVENT, STRIPE_EVENT.replace(b"evt_1", b"evt_2")]:
        post_to_hook(hook, body, sign_stripe(body))
    assert Task.objects.count() == 2


def test_a_signed_event_without_an_id_cannot_be_replayed_but_can_be_repeated(api):
    hook, headers = make_signed_hook(api, "slack"), sign_slack(b"{}", age=60)
    responses = [post_to_hook(hook, b"{}", signed_headers) for signed_headers in (headers, headers, sign_slack(b"{}"))]
    assert [response.json()["duplicate"] for response in responses] == [False, True, False]


@pytest.mark.parametrize("body", [b"", SVIX_EVENT])
@pytest.mark.parametrize(("age", "verified"), [(0, True), (600, False)])
def test_an_endpoint_verification_probe_is_answered_and_starts_no_task(api, body, age, verified):
    """The specification asks for an answer even when the probe's signature is invalid."""
    hook = make_signed_hook(api, "standard-webhooks")
    headers = build_standard_headers(STANDARD_SECRET, body, age=age) | {"webhook-challenge": "Y2hhbGxlbmdl"}
    response = post_to_hook(hook, body, headers)
    assert (response.status_code, Task.objects.count()) == (200, 0)
    sender = standardwebhooks.Webhook(STANDARD_SECRET)
    sender.verify_endpoint_verification_response("Y2hhbGxlbmdl", response["webhook-challenge-response"])
    assert [(entry["outcome"], entry["verified"]) for entry in list_deliveries(api, hook)] == [("ping", verified)]


def test_slacks_handshake_is_answered_only_with_a_valid_signature(api):
    hook = make_signed_hook(api, "slack", events=["app_mention"])
    body = b'{"type": "url_verification", "challenge": "abc"}'
    assert post_to_hook(hook, body, sign_slack(b"")).status_code == 401
    response = post_to_hook(hook, body, sign_slack(body))
    assert (response.status_code, response.json(), Task.objects.count()) == (200, {"challenge": "abc"}, 0)


@pytest.mark.parametrize(
    ("algorithm", "sign", "body", "content_type"),
    [
        ("slack", lambda body: {}, b"ssl_check=1&token=abc", FORM_CONTENT_TYPE),
        ("slack", sign_slack, b'{"type": "app_rate_limited"}', "application/json"),
        ("stripe", sign_stripe, b'{"id": "evt_1", "type": "v2.core.event_destination.ping"}', "application/json"),
    ],
)
def test_a_senders_status_message_starts_no_task(api, algorithm, sign, body, content_type):
    response = post_to_hook(make_signed_hook(api, algorithm), body, sign(body), content_type)
    assert (response.status_code, Task.objects.count()) == (200, 0)


def test_a_slash_command_gets_the_empty_200_that_slack_requires(api):
    hook = make_signed_hook(api, "slack", events=["/order"])
    body = urlencode({"command": "/order", "text": "ssl_check=1", "trigger_id": "1.2.a"}).encode()
    responses = [post_to_hook(hook, body, sign_slack(body, age), FORM_CONTENT_TYPE) for age in (60, 0)]
    assert [(response.status_code, response.content) for response in responses] == [(200, b"")] * 2
    assert Task.objects.get().input.attachment.startswith("Event: /order\n")


@pytest.mark.parametrize("payload", [[], "text", {"type": [], "id": {}, "event": 1, "event_id": 1, "action": {}}])
@for_each_sender
def test_a_body_of_an_unexpected_shape_is_an_unnamed_event(api, algorithm, sign, body, event, payload):
    body = json.dumps(payload).encode()
    assert post_to_hook(make_signed_hook(api, algorithm, events=["a"]), body, sign(body)).json() == NO_TASK


@pytest.mark.parametrize(
    ("events", "event", "expected_status"),
    [
        ([], "star", 202),
        (["issues", "push"], "star", 200),
        (["issues", "push"], "issues", 202),
        (["issues"], "issues_comment", 200),
        (["issues"], None, 200),
        (["issues.opened"], "issues", 202),
        (["issues.closed"], "issues", 200),
        (["pull_request*"], "pull_request_review", 202),
        (["push hook"], "Push Hook", 202),
    ],
)
def test_only_a_listed_event_starts_a_task(api, events, event, expected_status):
    hook = make_hook(api, events=events)
    assert hook["events"] == events
    assert deliver_event(hook, event=event).status_code == expected_status
    is_accepted = expected_status == 202
    assert Task.objects.exists() is is_accepted
    assert list_deliveries(api, hook)[0]["outcome"] == ("accepted" if is_accepted else "filtered")


def test_a_filtered_event_needs_a_valid_signature_and_can_be_replayed_once_it_is_listed(api, admin_client):
    hook = make_hook(api, events=["push"])
    assert deliver_event(hook, secret="wrong").status_code == 401
    deliver_event(hook)
    assert "is not among the hook" in replay_all(admin_client).text
    assert not Task.objects.exists()
    api.patch(f"/api/v1/webhooks/{hook['id']}", {"events": ["issues.opened"]})
    replay_all(admin_client)
    assert Task.objects.count() == 1


@pytest.mark.parametrize(
    ("fields", "field_name"),
    [
        *(({"events": events}, "events") for events in ["push", None, [1], ["a,b"], ["x" * 101], ["a"] * 101]),
        ({"signature_algorithm": "stripe", "signature_header": "x-slack-signature"}, "signature_header"),
        ({"signature_algorithm": "slack", "signature_header": "x-other"}, "signature_header"),
    ],
)
def test_an_invalid_setting_is_named(api, fields, field_name):
    response = api.post("/api/v1/webhooks", {"name": "new", "secret": SECRET} | fields)
    assert list(response.json()["error"]["fields"]) == [field_name]


def test_staff_edit_the_filter_as_a_comma_separated_list(admin_page, api):
    hook = make_hook(api, events=["push", "issues"])
    admin_page.goto(f"/admin/webhooks/webhook/{hook['id']}/change/")
    assert admin_page.input_value("#id_events") == "push, issues"
    admin_page.fill("#id_events", "issues.opened,  Push Hook, ")
    admin_page.locator("[name=_save]").click()
    admin_page.get_by_text("was changed successfully").wait_for()
    assert api.get(f"/api/v1/webhooks/{hook['id']}").json()["events"] == ["issues.opened", "Push Hook"]


def test_a_stored_secret_that_is_not_base64_is_401(api):
    hook = make_hook(api, secret="abcde")
    Webhook.objects.update(signature_header="svix-signature")
    assert get_status_and_code(post_to_hook(hook, SVIX_EVENT, sign_svix(SVIX_EVENT))) == (401, "invalid_signature")

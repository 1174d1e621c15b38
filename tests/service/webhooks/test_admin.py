import json

from playwright.sync_api import expect

from agents.models import Task
from agents.models.agent import get_or_create_default_agent
from tenants.models import AuditEntry, Tenant
from tests.service.webhooks.helpers import SECRET, create_resource, deliver_event, emit_event, send_due_deliveries
from webhooks.models import Callback, CallbackDelivery, HookDelivery, Webhook

HOOKS_URL = "/admin/webhooks/webhook/"
DELIVERIES_URL = "/admin/webhooks/hookdelivery/"
MARKUP = "<img src=x onerror=alert(1)>"
HOOK_FORM_DATA = {
    "name": "shop",
    "enabled": "on",
    "goal": "Handle it.",
    "priority": 2,
    "method": "POST",
    "signature_algorithm": "sha256",
    "id_header": "x-id",
    "event_header": "x-event",
    "deduplicate_bodies": "auto",
}


def replay_all(admin_client):
    selected = list(HookDelivery.objects.values_list("pk", flat=True))
    return admin_client.post(DELIVERIES_URL, {"action": "replay", "_selected_action": selected}, follow=True)


def test_staff_see_why_a_delivery_was_refused_and_replay_another(admin_page, api, hook):
    create_resource(api, "secrets", name="crm", value="planted-crm-credential")
    body = json.dumps({"title": MARKUP, "note": "use planted-crm-credential", "password": "hunter2"}).encode()
    first = deliver_event(hook, body).json()["task_id"]
    deliver_event(hook, secret="wrong", event=MARKUP)
    admin_page.goto(DELIVERIES_URL)
    admin_page.locator("#nav-sidebar").get_by_role("link", name="Inbound hooks").click()
    admin_page.locator("#result_list").get_by_role("link", name="Deliveries").click()
    expect(admin_page.get_by_text("is not the HMAC-SHA256 of this body")).to_be_visible()
    admin_page.locator("#result_list tr", has_text="accepted").get_by_role("link").first.click()
    expect(admin_page.locator("pre")).to_contain_text(MARKUP)
    assert not [text for text in ("planted-crm", "hunter2") if text in admin_page.content()]
    admin_page.get_by_role("button", name="Replay as a new task").click()
    expect(admin_page.get_by_text("1 delivery replayed.")).to_be_visible()
    replayed = Task.objects.exclude(pk=first).get()
    assert (replayed.key, replayed.input.attachment) == (api.key, Task.objects.get(pk=first).input.attachment)
    assert AuditEntry.objects.get(action="replayed").actor_name == "operator"
    assert deliver_event(hook, body).json()["task_id"] == first


def test_staff_read_a_callbacks_attempts_and_send_it_again(admin_page, tenant, receiver, callback):
    receiver.replies = [(503, {"Retry-After": "900"})]
    emit_event(tenant, result=f"{MARKUP} {callback['secret']}")
    send_due_deliveries()
    admin_page.goto(DELIVERIES_URL)
    admin_page.locator("#nav-sidebar").get_by_role("link", name="Callback deliveries").click()
    admin_page.locator("#result_list tr", has_text="answered 503").get_by_role("link").first.click()
    expect(admin_page.locator("pre")).to_contain_text(MARKUP)
    assert callback["secret"] not in admin_page.content()
    admin_page.get_by_role("button", name="Send again now").click()
    expect(admin_page.get_by_text("1 delivery queued")).to_be_visible()
    send_due_deliveries()
    assert (len(receiver.received), CallbackDelivery.objects.get().status) == (2, "delivered")


def test_only_the_redacted_beginning_of_a_large_body_is_shown(admin_client, hook):
    deliver_event(hook, json.dumps({"password": "hunter2", "note": SECRET, "lines": ["filler"] * 100_000}).encode())
    page = admin_client.get(f"{DELIVERIES_URL}{HookDelivery.objects.get().pk}/change/").text
    assert 1_000 < page.count("filler") < 10_000
    assert not [text for text in ("hunter2", "Secret to Everybody") if text in page]


def test_only_a_verified_readable_event_is_replayed(admin_client, hook):
    deliver_event(hook, secret="wrong")
    deliver_event(hook, b"{")
    deliver_event(hook, event="ping")
    for delivery in HookDelivery.objects.all():
        assert "Replay as a new task" not in admin_client.get(f"{DELIVERIES_URL}{delivery.pk}/change/").text
    assert "Only an event with a valid signature" in replay_all(admin_client).text
    assert not Task.objects.exists()


def test_a_refused_event_that_was_replayed_is_not_run_again_by_a_redelivery(admin_client, hook):
    Tenant.objects.update(max_queued_tasks=0)
    assert deliver_event(hook, id="one").status_code == 429
    Tenant.objects.update(max_queued_tasks=5)
    replay_all(admin_client)
    assert deliver_event(hook, id="one").json() == {"task_id": str(Task.objects.get().pk), "duplicate": True}


def test_staff_make_edit_and_delete_a_hook(admin_client, tenant, other_tenant):
    form_data = HOOK_FORM_DATA | {"tenant": tenant.pk, "secret": SECRET}
    for field, value in [("secret", ""), ("agent", get_or_create_default_agent(other_tenant).pk)]:
        assert list(
            admin_client.post(f"{HOOKS_URL}add/", form_data | {field: value}).context["adminform"].form.errors
        ) == [field]
    admin_client.post(f"{HOOKS_URL}add/", form_data)
    url = f"{HOOKS_URL}{Webhook.objects.get().pk}"
    assert "Secret to Everybody" not in admin_client.get(f"{url}/change/").text
    admin_client.post(f"{url}/change/", HOOK_FORM_DATA | {"name": "renamed"})
    assert deliver_event({"path": "/hooks/acme/renamed"}).status_code == 202
    admin_client.post(f"{url}/delete/", {"post": "yes"})
    assert (Webhook.objects.count(), HookDelivery.objects.count(), Task.objects.count()) == (0, 0, 1)


def test_staff_disable_a_callback_without_seeing_the_key_in_its_url(admin_client, api):
    callback = create_resource(api, "callbacks", url="https://example.com/in?token=planted-in-the-address")
    url = f"/admin/webhooks/callback/{callback['id']}/change/"
    admin_client.post(url, {"events": ["task.failed"]})
    assert Callback.objects.values_list("enabled", "events").get() == (False, ["task.failed"])
    entries = [f"/admin/tenants/auditentry/{entry.pk}/change/" for entry in AuditEntry.objects.all()]
    for page in [url, "/admin/webhooks/callback/", *entries]:
        assert "planted" not in admin_client.get(page).text, page

import base64
from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from cryptography.fernet import Fernet
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.test import Client
from django.utils import timezone
from limits import RateLimitItemPerMinute
from playwright.sync_api import expect

from kernova_site import data_directory, environment
from kernova_site.operations.heartbeat import build_current_process, verify_key_compatibility
from tenants.accounts import revoke_key, start_erasure
from tenants.models import ApiKey, AuditEntry, Secret, Tenant
from tenants.rate_limit import RequestCounter
from tests.service.factories import ACTOR, create_api_client
from tests.service.operations.helpers import read_raw_tables, reserve_closed_port, run_json_command
from tests.service.webhooks.helpers import deliver_event, make_hook

PASSWORD = "a long enough password"


@pytest.fixture
def log_in(admin_user):
    admin_user.set_password(PASSWORD)
    admin_user.save()

    def post_login(address, password=PASSWORD, username="operator"):
        return Client().post("/admin/login/", {"username": username, "password": password}, REMOTE_ADDR=address)

    return post_login


@pytest.mark.parametrize(
    ("address", "equivalent_address"),
    [("203.0.113.9", "203.0.113.9"), ("2001:db8::1", "2001:db8::2"), ("unknown", "not an address")],
)
def test_five_wrong_passwords_lock_out_only_their_address_for_15_minutes(log_in, address, equivalent_address):
    assert [log_in(address, "wrong guess").status_code for _ in range(5)] == [200] * 4 + [429]
    locked_response = log_in(equivalent_address)
    assert (locked_response.status_code, locked_response["Retry-After"]) == (429, "900")
    assert log_in("198.51.100.1").status_code == 302
    assert log_in(address).status_code == 429
    assert "wrong guess" not in str(read_raw_tables())
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
    assert log_in(address).status_code == 302


def test_ipv4_addresses_in_ipv6_form_are_locked_out_one_by_one(log_in):
    for _ in range(5):
        log_in("::ffff:203.0.113.9", "wrong guess")
    assert (log_in("203.0.113.9").status_code, log_in("::ffff:198.51.100.1").status_code) == (429, 302)


def test_a_hook_returns_404_once_its_tenants_erasure_has_started(api, tenant):
    hook = make_hook(api)
    assert deliver_event(hook).status_code == 202
    start_erasure(ACTOR, tenant, tenant.slug)
    for path in (hook["path"], f"/hooks/{tenant.slug}/{hook['name']}"):
        assert deliver_event({"path": path}, b"{}").status_code == 404


def test_another_user_at_the_same_address_is_not_locked_out(log_in):
    for _ in range(6):
        log_in("203.0.113.9", "wrong", username="somebody")
    assert log_in("203.0.113.9").status_code == 302


def test_the_browser_refuses_an_injected_script(admin_page):
    admin_page.goto("/admin/tenants/tenant/")
    admin_page.evaluate("""() => {
        const script = document.createElement("script");
        script.textContent = "window.injected = true";
        document.body.append(script);
    }""")
    assert admin_page.evaluate("window.injected") is None
    assert "Content Security Policy" in admin_page.errors.pop()


def test_only_the_admin_itself_may_frame_its_forms(admin_page):
    page = admin_page
    policy = page.goto("/admin/tenants/apikey/add/").headers["content-security-policy"]
    assert "frame-ancestors 'self'" in policy.split("; ")

    page.get_by_text("more_vert").first.click()
    page.get_by_text("Add another organisation").click()
    form = page.frame_locator("iframe")
    form.locator("#id_name").fill("Globex")
    form.locator("#id_slug").fill("globex")
    form.locator("[name=_save]").click()
    expect(page.locator("#id_tenant option:checked")).to_have_text("Globex")


def test_the_api_reference_runs_without_eval(page):
    assert "unsafe-eval" not in page.goto("/api/docs").headers["content-security-policy"]
    page.get_by_placeholder("Filter by tag").fill("key")
    page.get_by_text("/api/v1/key/rotate").click()
    expect(page.get_by_text("overlap_seconds").first).to_be_visible()


def send_with_token(token, path="/api/v1/key", method="get"):
    return getattr(Client(), method)(
        path, content_type="application/json", headers={"Authorization": f"Bearer {token}"}
    )


def test_a_rotated_key_accepts_both_tokens_until_the_overlap_ends(tenant):
    api = create_api_client(tenant, scopes=["approve"], expires_at=timezone.now() + timedelta(days=9))
    before = api.get("/api/v1/key").json()
    rotated = api.post("/api/v1/key/rotate", {"overlap_seconds": 60}).json()
    new_token = rotated["api_key"]
    assert all(rotated[name] == before[name] for name in ("id", "scopes", "expires_at"))
    assert send_with_token(api.token).status_code == send_with_token(new_token).status_code == 200
    assert api.post("/api/v1/key/rotate").json()["error"]["code"] == "already_rotated"
    entry = AuditEntry.objects.get(action="rotated")
    assert entry.after["previous_token_hash"] == "[hidden]"
    assert new_token not in str(read_raw_tables())

    ApiKey.objects.update(previous_expires_at=timezone.now())
    assert send_with_token(api.token).json()["error"]["message"] == "This API key is replaced."
    assert send_with_token(new_token).status_code == 200


@pytest.mark.parametrize(
    "invalidate_key", [lambda key: revoke_key(ACTOR, key), lambda key: ApiKey.objects.update(expires_at=timezone.now())]
)
def test_revocation_and_expiry_invalidate_both_tokens(api, invalidate_key):
    new_token = api.post("/api/v1/key/rotate").json()["api_key"]
    invalidate_key(api.key)
    assert send_with_token(api.token).status_code == send_with_token(new_token).status_code == 401


def test_staff_rotate_a_key_without_overlap(admin_page, api):
    admin_page.goto(f"/admin/tenants/apikey/{api.key.pk}/change/")
    admin_page.get_by_role("link", name="Rotate").click()
    admin_page.get_by_label("Overlap hours").fill("0")
    admin_page.get_by_role("button", name="Rotate").click()
    assert send_with_token(admin_page.locator("#api-key").inner_text()).status_code == 200
    assert send_with_token(api.token).status_code == 401


def test_staff_cannot_rotate_a_revoked_key(admin_client, api):
    revoke_key(ACTOR, api.key)
    assert "is revoked" in admin_client.post(f"/admin/tenants/apikey/{api.key.pk}/rotate/", {"overlap_hours": 1}).text


def create_live_process(**fields):
    process = build_current_process(web_threads=4)
    vars(process).update(alive_until=timezone.now() + timedelta(minutes=1), **fields)
    process.save()
    return process


def test_a_set_encryption_key_is_rotated_once_every_process_writes_with_the_new_one(api, settings, monkeypatch):
    api.post("/api/v1/secrets", {"name": "crm", "value": "s3cret"})
    [old_key], new_key = settings.KERNOVA_ENCRYPTION_KEYS, data_directory.generate_key()
    monkeypatch.setenv("KERNOVA_ENCRYPTION_KEYS", old_key)
    with pytest.raises(CommandError, match="NEW,OLD"):
        run_json_command("rotate_encryption_key")
    settings.KERNOVA_ENCRYPTION_KEYS = [old_key, new_key]
    outdated_process = create_live_process()
    settings.KERNOVA_ENCRYPTION_KEYS = [new_key, old_key]
    verify_key_compatibility(build_current_process())
    with pytest.raises(CommandError, match="Restart these"):
        run_json_command("rotate_encryption_key")
    outdated_process.delete()
    assert run_json_command("rotate_encryption_key") == {"reencrypted": 1}
    settings.KERNOVA_ENCRYPTION_KEYS = [new_key]
    assert Secret.objects.get().value == "s3cret"


def test_a_generated_encryption_key_is_rotated_while_kernova_is_stopped(api, settings, tmp_path):
    settings.KERNOVA_HOME = tmp_path
    settings.KERNOVA_ENCRYPTION_KEYS = [old_key] = [data_directory.get_or_create_key(tmp_path, "encryption_keys")]
    api.post("/api/v1/secrets", {"name": "crm", "value": "s3cret"})
    server = create_live_process()
    with pytest.raises(CommandError, match="Stop Kernova first"):
        run_json_command("rotate_encryption_key")
    server.delete()
    run_json_command("rotate_encryption_key")
    [file] = tmp_path.iterdir()
    new_key, retained_key = file.read_text().split()
    assert (retained_key, file.stat().st_mode & 0o777) == (old_key, 0o600)
    [ciphertext] = (cell for cell in read_raw_tables()["tenants_secret"][0] if str(cell).startswith("gAAAA"))
    assert Fernet(new_key).decrypt(ciphertext) == b'"s3cret"'


@pytest.mark.parametrize(
    ("peer_fields", "variable"),
    [({"encryption_keys": ["other"]}, "KERNOVA_ENCRYPTION_KEYS"), ({"secret_key": "other"}, "KERNOVA_SECRET_KEY")],
)
def test_keys_must_agree_with_those_of_live_processes(db, peer_fields, variable):
    peer = create_live_process(**peer_fields)
    with pytest.raises(ImproperlyConfigured, match=variable):
        verify_key_compatibility(build_current_process(web_threads=4))
    peer.alive_until = timezone.now()
    peer.save()
    verify_key_compatibility(build_current_process(web_threads=4))


def test_a_tenants_keys_share_its_request_limit(api, other_api, tenant):
    Tenant.objects.update(max_requests_per_minute=3)
    responses = [client.get("/api/v1/agents") for client in (api, create_api_client(tenant), api, api, other_api)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429, 200]
    assert responses[3].json()["error"]["code"] == "rate_limited"
    assert 50 <= int(responses[3]["Retry-After"]) <= 60


def test_without_redis_the_api_stays_up_and_limited(api, settings, caplog):
    Tenant.objects.update(max_requests_per_minute=2)
    with reserve_closed_port() as port:
        settings.REDIS_URL = f"redis://127.0.0.1:{port}"
        assert [api.get("/api/v1/agents").status_code for _ in range(3)] == [200, 200, 429]
    assert caplog.text.count("Redis failed") == 1


@pytest.mark.skipif(not django_settings.REDIS_URL, reason="needs Redis")
def test_processes_share_one_count_through_redis(tenant):
    counters = [RequestCounter(django_settings.REDIS_URL) for _ in range(3)]
    retry_delays = [counter.record_request(RateLimitItemPerMinute(2), str(tenant.pk)) for counter in counters]
    assert [bool(seconds) for seconds in retry_delays] == [False, False, True]


@pytest.mark.parametrize(
    ("read_url", "name", "value"),
    [
        *[
            (environment.read_public_url, "KERNOVA_PUBLIC_URL", url)
            for url in ("kernova.example", "https://kernova.example/agents", "https://a:b@kernova.example")
        ],
        *[(environment.read_redis_url, "REDIS_URL", url) for url in ("localhost:6379", "redis://host:port")],
    ],
)
def test_an_invalid_url_variable_is_named(monkeypatch, read_url, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ImproperlyConfigured, match=name):
        read_url()


def test_an_encryption_key_in_standard_base64_is_accepted(api, settings):
    settings.KERNOVA_ENCRYPTION_KEYS = [base64.b64encode(b"\xfb\xff" * 16).decode()]
    assert {"+", "/"} <= set(settings.KERNOVA_ENCRYPTION_KEYS[0])
    assert api.post("/api/v1/secrets", {"name": "crm", "value": "s3cret"}).status_code == 201
    assert Secret.objects.get().value == "s3cret"

"""The APIs and admin pages that write provider keys and an organisation's provider rules."""

import json

import pytest
from django.db import connection
from playwright.sync_api import expect

from routing import models
from routing.catalogue import get_tenant_router
from routing.models import ProviderCredential
from tenants.accounts import start_erasure
from tenants.models import AuditEntry
from tests.service.factories import ACTOR, create_api_client

OWN_URL, INTERNAL_URL, TENANTS_URL = "/api/v1/provider-keys", "/api/v1/internal/credentials", "/api/v1/internal/tenants"
ADMIN_URL = "/admin/routing/providercredential"
KEY = {"provider": "anthropic", "api_key": "planted-key"}
ADDRESS = {"base_url": "http://localhost/staff-only", "headers": {"X-Proxy": "planted-header"}}


def list_error_fields(response):
    assert response.status_code == 400, response.json()
    return list(response.json()["error"]["fields"])


def test_no_response_page_table_or_audit_entry_shows_a_secret(api, internal_api, admin_client, tenant):
    created = internal_api.post(INTERNAL_URL, KEY | ADDRESS | {"tenant": str(tenant.pk), "weight": 3})
    key_id = created.json()["id"]
    assert (created.status_code, created.json()["header_names"], created.json()["weight"]) == (201, ["X-Proxy"], 3)
    invalid_form = {"weight": "0", "api_key": "planted-key-3", "headers": '{"a": "planted-header"}'}
    tenant_responses = [api.patch(f"{OWN_URL}/{key_id}", {"api_key": "planted-key-2"}), api.get(OWN_URL)]
    staff_responses = [
        internal_api.get(f"{INTERNAL_URL}?tenant={tenant.pk}&provider=anthropic"),
        admin_client.get(f"{ADMIN_URL}/"),
        admin_client.get(f"{ADMIN_URL}/{key_id}/change/"),
        admin_client.post(f"{ADMIN_URL}/{key_id}/change/", invalid_form),
    ]

    for response in (*tenant_responses, *staff_responses):
        assert (response.status_code, key_id[:8] in response.text, "planted" in response.text) == (200, True, False)
    assert not any("staff-only" in response.text or "X-Proxy" in response.text for response in tenant_responses)
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM routing_providercredential")
        assert "planted" not in str(cursor.fetchall())
    entries = AuditEntry.objects.filter(object_id=key_id).order_by("pk")
    assert [entry.action for entry in entries] == ["created", "updated"]
    assert "planted" not in str(list(entries.values()))


def test_a_tenant_reaches_only_its_own_keys_and_only_with_the_manage_scope(api, other_api, internal_api, tenant):
    own_id, platform_id = api.post(OWN_URL, KEY).json()["id"], internal_api.post(INTERNAL_URL, KEY).json()["id"]
    assert [row["id"] for row in api.get(OWN_URL).json()["results"]] == [own_id]
    assert other_api.delete(f"{OWN_URL}/{own_id}").status_code == 404
    assert api.delete(f"{OWN_URL}/{platform_id}").status_code == 404
    assert create_api_client(tenant, scopes=["submit"]).get(OWN_URL).status_code == 403
    assert api.delete(f"{OWN_URL}/{own_id}").status_code == 204


@pytest.mark.parametrize(
    "fields",
    [
        {"base_url": "http://localhost/v1"},
        {"headers": {"a": "b"}},
        {"tenant": None},
        {"provider": "unknown"},
        {"provider": "ollama"},
        {"provider": "xai"},
        {"api_key": ""},
        {"api_key": "line\nbreak"},
        {"api_key": "clé"},
        {"weight": 0},
    ],
    ids=str,
)
def test_a_tenants_invalid_field_is_refused_by_name(api, tenant, monkeypatch, fields):
    monkeypatch.setenv("OLLAMA_BASE_URL", "http://localhost/v1")
    tenant.allowed_providers = ["anthropic", "ollama"]
    tenant.save()
    assert list_error_fields(api.post(OWN_URL, KEY | fields)) == list(fields)


@pytest.mark.parametrize("address", ["http://user:secret@localhost/", "http://localhost/?token=secret"])
def test_a_tenants_key_is_never_sent_to_an_address_that_may_hold_the_operators_secret(
    api, other_api, tenant, monkeypatch, address
):
    assert api.post(OWN_URL, KEY).status_code == 201
    monkeypatch.setenv("ANTHROPIC_BASE_URL", address)

    response = other_api.post(OWN_URL, KEY)

    assert list_error_fields(response) == ["provider"]
    assert "localhost" not in response.text
    assert get_tenant_router(tenant.pk).get_candidate("claude-sonnet-5").reason == "own_key_required"


@pytest.mark.parametrize(
    "fields",
    [
        {"tenant": ""},
        {"tenant": "acme"},
        {"tenant": "00000000-0000-0000-0000-000000000000"},
        {"base_url": "file:///tmp"},
        {"base_url": "http://user:secret@localhost"},
        {"headers": {"Host": "localhost"}},
        {"headers": {"a b": "c"}},
        {"headers": {"a": "b\r\nc: d"}},
        {"headers": {"a": 1}},
        {"headers": {"a": "b", "A": "c"}},
    ],
    ids=str,
)
def test_an_invalid_internal_field_is_refused_by_name(internal_api, fields):
    assert list_error_fields(internal_api.post(INTERNAL_URL, KEY | fields)) == list(fields)


def test_a_provider_needs_a_key_or_an_address_as_the_catalogue_says(internal_api):
    assert list_error_fields(internal_api.post(INTERNAL_URL, {"provider": "xai"})) == ["api_key"]
    assert list_error_fields(internal_api.post(INTERNAL_URL, {"provider": "ollama"})) == ["base_url"]
    assert internal_api.post(INTERNAL_URL, {"provider": "ollama", "base_url": "http://localhost/v1"}).status_code == 201


def test_a_stored_secret_cannot_be_moved_to_another_owner_provider_or_address(internal_api, tenant):
    url = f"{INTERNAL_URL}/{internal_api.post(INTERNAL_URL, KEY | ADDRESS | {'tenant': str(tenant.pk)}).json()['id']}"
    new_address = {"base_url": "http://localhost/other"}
    assert list_error_fields(internal_api.patch(url, {"tenant": None})) == ["tenant"]
    assert list_error_fields(internal_api.patch(url, {"provider": "xai"})) == ["provider"]
    assert list_error_fields(internal_api.patch(url, new_address)) == ["api_key", "headers"]
    assert internal_api.patch(url, KEY | new_address | {"headers": {}}).json()["header_names"] == []


def test_the_number_of_keys_is_limited_for_each_owner(api, other_api, monkeypatch):
    monkeypatch.setattr(models, "MAX_CREDENTIALS_PER_OWNER", 1)
    assert [client.post(OWN_URL, KEY).status_code for client in (api, api, other_api)] == [201, 400, 201]


def test_staff_create_and_edit_an_organisation_with_every_field_of_the_admin_form(internal_api, admin_client):
    created = internal_api.post(TENANTS_URL, {"slug": "initech", "allowed_providers": ["xai"]}).json()
    url = f"{TENANTS_URL}/{created['id']}"
    assert (created["name"], created["daily_cap_usd"], created["allow_platform_credentials"]) == (
        "initech",
        "100",
        False,
    )
    form = admin_client.get(f"/admin/tenants/tenant/{created['id']}/change/").context["adminform"].form
    assert form.fields.keys() - created.keys() == {"restricts_providers"}

    changes = {"allowed_providers": None, "paused": True, "monthly_cap_usd": "5", "tool_policy": {"deny": ["*"]}}
    assert internal_api.patch(url, changes).json() == internal_api.get(url).json() == created | changes
    assert AuditEntry.objects.filter(object_id=created["id"]).count() == 2
    assert internal_api.delete(url).status_code == 405


@pytest.mark.parametrize(
    "fields",
    [
        {"slug": "globex"},
        {"allowed_providers": ["unknown"]},
        {"allowed_providers": "xai"},
        {"enabled_plugins": ["unknown"]},
        {"max_running_tasks": 0},
        {"tool_policy": {"permit": []}},
        {"erased_at": None},
    ],
    ids=str,
)
def test_an_organisations_invalid_field_is_refused_by_name(internal_api, tenant, other_tenant, fields):
    assert list_error_fields(internal_api.patch(f"{TENANTS_URL}/{tenant.pk}", fields)) == list(fields)


def test_an_erased_organisation_cannot_be_resumed_or_given_a_key(internal_api, tenant):
    start_erasure(ACTOR, tenant, "acme")
    assert internal_api.patch(f"{TENANTS_URL}/{tenant.pk}", {"paused": False}).status_code == 409
    assert list_error_fields(internal_api.post(INTERNAL_URL, KEY | {"tenant": str(tenant.pk)})) == ["tenant"]


def test_the_admin_keeps_secrets_that_are_left_empty_unless_the_address_changes(admin_client):
    key = ProviderCredential.objects.create(**KEY, **ADDRESS)

    def submit_form(**fields):
        values = {"weight": "2", "enabled": "on", "base_url": key.base_url, "api_key": "", "headers": ""} | fields
        response = admin_client.post(f"{ADMIN_URL}/{key.pk}/change/", values)
        key.refresh_from_db()
        return sorted(response.context["adminform"].form.errors) if response.status_code == 200 else []

    assert submit_form(base_url="http://localhost/other") == ["api_key", "headers"]
    assert submit_form(headers='{"Host": "a"}') == submit_form(headers="[") == ["headers"]
    assert submit_form() == []
    assert (key.weight, key.api_key, key.headers) == (2, KEY["api_key"], ADDRESS["headers"])
    assert submit_form(api_key="rotated", headers="{}") == []
    assert (key.api_key, key.headers) == ("rotated", {})


@pytest.mark.parametrize("secret_fields", [{}, {"api_key": "rotated"}, {"headers": '{"X-Unsaved": "value"}'}], ids=str)
def test_an_invalid_admin_form_asks_again_for_the_secrets_that_it_clears(admin_client, secret_fields):
    key = ProviderCredential.objects.create(**KEY, **ADDRESS)
    values = {"weight": "0", "base_url": key.base_url} | secret_fields

    response = admin_client.post(f"{ADMIN_URL}/{key.pk}/change/", values)

    assert response.context["adminform"].form.errors.keys() == {"weight", *secret_fields}
    assert ("X-Proxy" in response.text, "X-Unsaved" in response.text) == (True, False)


def test_the_admin_does_not_decrypt_headers_in_the_format_of_a_dump(admin_client):
    key, headers = ProviderCredential.objects.create(**KEY, **ADDRESS), {"__encrypted__": "value"}
    values = {"weight": "1", "base_url": key.base_url, "headers": json.dumps(headers)}

    assert admin_client.post(f"{ADMIN_URL}/{key.pk}/change/", values).status_code == 302
    assert ProviderCredential.objects.get().headers == headers


def test_staff_add_a_key_and_restrict_providers_in_the_browser(admin_page, tenant):
    page = admin_page
    page.goto(f"{ADMIN_URL}/add/?provider=xai")
    page.locator("#id_api_key").fill("planted-key")
    page.locator("[name=_save]").click()
    expect(page.locator("#result_list").get_by_text("The operator")).to_be_visible()
    assert list(ProviderCredential.objects.values_list("provider", "api_key")) == [("xai", "planted-key")]

    def save_tenant(selector):
        page.goto(f"/admin/tenants/tenant/{tenant.pk}/change/")
        page.locator(selector).click()
        page.locator("[name=_save]").click()
        expect(page.get_by_text("was changed successfully")).to_be_visible()
        tenant.refresh_from_db()
        return tenant.allowed_providers

    assert save_tenant("#id_restricts_providers") == []
    assert save_tenant("[name=allowed_providers][value=xai]") == ["xai"]
    assert save_tenant("#id_restricts_providers") is None

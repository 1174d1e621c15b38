import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import reverse
from playwright.sync_api import expect

from agents.models import Agent, Product
from agents.models.records import RECORD_MODELS
from tenants.access import filter_internal_admin_permission, is_internal_admin
from tenants.models import ApiKey, AuditEntry, Secret, Tenant
from tests.service.factories import AgentFactory, ProductFactory, StaffFactory

MARKUP = "<img src=x onerror=alert(1)>"
EDITABLE_MODELS = [Tenant, ApiKey, Secret, User, Agent, *RECORD_MODELS]


def build_admin_url(model, page, *arguments):
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_{page}", args=arguments)


def build_agent_form(agent, **changes):
    return {"name": agent.name, "role": agent.role, "description": agent.description, **changes}


def test_the_permission_grants_access_to_every_page_and_markup_is_escaped(admin_client, api, tenant):
    api.post("/api/v1/secrets", {"name": "a", "value": "b"})
    for path in ["agents", *(model._meta.verbose_name_plural for model in RECORD_MODELS)]:
        api.post(f"/api/v1/{path}", {"name": MARKUP, "description": MARKUP})
    pages = [build_admin_url(model, "changelist") for model in apps.get_models() if admin.site.is_registered(model)]
    pages += [build_admin_url(model, "add") for model in EDITABLE_MODELS]
    pages += [
        build_admin_url(model, "change", model.objects.latest("pk").pk) for model in [*EDITABLE_MODELS, AuditEntry]
    ]
    pages += [
        build_admin_url(Agent, "delete", Agent.objects.get(name=MARKUP).pk),
        build_admin_url(Tenant, "history", tenant.pk),
    ]
    for page in pages:
        response = admin_client.get(page, follow=True)
        assert response.status_code == 200, page
        assert MARKUP not in response.text, page


@pytest.mark.parametrize("model", [Agent, Product, AuditEntry, User])
@pytest.mark.parametrize(
    "suffix", ["?q=%00", "?tenant__id__exact=%00", "?p=x&o=99", "%00/change/", f"{'9' * 30}/change/"]
)
def test_a_malformed_url_causes_no_server_error(admin_client, model, suffix):
    assert admin_client.get(build_admin_url(model, "changelist") + suffix).status_code in (200, 302, 400)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", "a\x00"),
        ("name", "default"),
        ("config", '{"loop": {}}'),
        ("config", "[]"),
        ("config", '{"a": NaN}'),
        ("config", "[" * 50_000),
        ("tool_policy", '{"allow": "*"}'),
    ],
    ids=range(7),
)
def test_a_bad_form_names_the_field(admin_client, tenant, field, value):
    agent = AgentFactory(tenant=tenant)
    response = admin_client.post(build_admin_url(Agent, "change", agent.pk), build_agent_form(agent, **{field: value}))
    assert list(response.context["adminform"].form.errors) == [field]


def test_staff_pause_an_agent_and_make_it_the_default(admin_client, tenant):
    agent = AgentFactory(tenant=tenant)
    form = build_agent_form(agent, paused="on", is_default="on", config=r'{"a": "\u0000"}')
    admin_client.post(build_admin_url(Agent, "change", agent.pk), form)
    assert Agent.objects.values_list("id", "paused", "config").get(is_default=True) == (agent.pk, True, {"a": "\ufffd"})
    entry = AuditEntry.objects.get(object_id=agent.pk)
    assert (entry.actor_name, entry.before["paused"], entry.after["paused"]) == ("operator", False, True)


def test_an_agent_is_added_as_the_default(admin_client, tenant):
    admin_client.post(
        build_admin_url(Agent, "add"), {"tenant": tenant.pk, "name": "new", "role": "general", "is_default": "on"}
    )
    assert Agent.objects.get(is_default=True).name == "new"


def test_the_default_agent_is_not_deleted_and_the_page_says_why(admin_client, agent):
    response = admin_client.post(build_admin_url(Agent, "delete", agent.pk), {"post": "yes"}, follow=True)
    assert "The default agent cannot be deleted" in response.text
    assert Agent.objects.count() == 1


def test_a_bulk_delete_is_audited_row_by_row(admin_client, tenant):
    selected = [product.pk for product in ProductFactory.create_batch(2, tenant=tenant)]
    form = {"action": "delete_selected", "post": "yes"}
    assert (
        admin_client.post(build_admin_url(Product, "changelist"), form | {"_selected_action": ["x"]}).status_code == 400
    )
    admin_client.post(build_admin_url(Product, "changelist"), form | {"_selected_action": selected})
    assert (Product.objects.count(), AuditEntry.objects.filter(action="deleted").count()) == (0, 2)


def test_the_audit_log_is_read_only(admin_client, api):
    pk = AuditEntry.objects.get().pk
    pages = [
        build_admin_url(AuditEntry, "add"),
        build_admin_url(AuditEntry, "change", pk),
        build_admin_url(AuditEntry, "delete", pk),
    ]
    assert [admin_client.post(page, {"post": "yes"}).status_code for page in pages] == [403, 403, 403]


def test_a_key_needs_one_owner_and_can_be_revoked(admin_client, api):
    assert "Choose either" in admin_client.post(build_admin_url(ApiKey, "add"), {"name": "orphan"}).text
    admin_client.post(build_admin_url(ApiKey, "changelist"), {"action": "revoke", "_selected_action": [api.key.pk]})
    assert api.get("/api/v1/agents").status_code == 401


def test_renaming_a_secret_keeps_its_value(admin_client, tenant):
    admin_client.post(build_admin_url(Secret, "add"), {"tenant": tenant.pk, "name": "old", "value": "kept"})
    admin_client.post(build_admin_url(Secret, "change", Secret.objects.get().pk), {"name": "new", "value": ""})
    assert Secret.objects.values_list("name", "value").get() == ("new", "kept")


def test_granting_the_permission_is_audited(admin_client):
    user = StaffFactory()
    grant = {"is_active": "on", "is_staff": "on", "user_permissions": [filter_internal_admin_permission().get().pk]}
    admin_client.post(build_admin_url(User, "change", user.pk), {"username": user.username, **grant})
    assert is_internal_admin(user)
    assert AuditEntry.objects.get().after["internal_admin"] is True


def test_a_key_made_in_the_browser_is_shown_once_and_works(admin_page, tenant, client):
    admin_page.goto("/")
    admin_page.locator("#nav-sidebar").get_by_role("link", name="API keys").click()
    admin_page.goto(f"{admin_page.url}add/?tenant={tenant.pk}")
    admin_page.get_by_label("Name").fill("Shop")
    admin_page.get_by_label("manage:").check()
    admin_page.get_by_role("button", name="Save", exact=True).click()
    token = admin_page.locator("#api-key").inner_text()
    assert client.get("/api/v1/agents", HTTP_AUTHORIZATION=f"Bearer {token}").status_code == 200
    admin_page.goto(build_admin_url(ApiKey, "change", ApiKey.objects.get().pk))
    assert token not in admin_page.content()


def test_the_api_docs_load_from_this_server_alone(page):
    page.goto("/api/docs")
    expect(page.locator('[data-path="/api/v1/agents"]').first).to_be_visible(timeout=15_000)

import io
import json
import re
import uuid
from datetime import timedelta

import pytest
from django.contrib.admindocs.views import simplify_regex
from django.contrib.auth.models import Group
from django.core.management import CommandError, call_command
from django.test import Client
from django.urls import URLResolver, path
from django.utils import timezone
from rest_framework.response import Response

from kernova_site import urls
from tenants.access import filter_internal_admin_permission, is_internal_admin
from tenants.accounts import revoke_key
from tenants.api.views import InternalView
from tenants.models import ApiKey, AuditEntry, Tenant
from tests.service.factories import ACTOR, StaffFactory, create_api_client, make_internal_admin


class ActorKindView(InternalView):
    def post(self, request):
        return Response({"actor": self.actor.kind})


urlpatterns = [path("api/internal", ActorKindView.as_view()), *urls.urlpatterns]
pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


def run_json_command(*arguments):
    output = io.StringIO()
    call_command(*arguments, stdout=output)
    return json.loads(output.getvalue())


def test_a_token_is_stored_nowhere(api):
    assert api.token not in str([*ApiKey.objects.values(), *AuditEntry.objects.values()])
    assert api.key.token_hash not in str(list(AuditEntry.objects.values()))


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer knv_wrong", "Basic abc", "Bearer \xff\x00"])
def test_a_request_without_a_known_key_is_unauthenticated(client, header):
    response = client.get("/api/v1/agents", HTTP_AUTHORIZATION=header)
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")


def test_a_revoked_or_expired_key_stops_working(api, tenant):
    revoke_key(ACTOR, api.key)
    expired = create_api_client(tenant, expires_at=timezone.now())
    assert "revoked" in api.get("/api/v1/agents").json()["error"]["message"]
    assert "expired" in expired.get("/api/v1/agents").json()["error"]["message"]
    assert (
        create_api_client(tenant, expires_at=timezone.now() + timedelta(hours=1)).get("/api/v1/agents").status_code
        == 200
    )


@pytest.mark.parametrize("resource", ["agents", "products", "secrets"])
def test_managing_needs_a_tenants_key_with_that_scope(tenant, internal_api, admin_client, resource):
    url = f"/api/v1/{resource}"
    response = create_api_client(tenant, scopes=["submit", "approve"]).get(url)
    assert (response.status_code, response.json()["error"]["message"]) == (403, "This API key lacks the scope manage.")
    assert create_api_client(tenant, scopes=["manage"]).get(url).status_code == 200
    assert (internal_api.get(url).status_code, admin_client.get(url).status_code) == (403, 401)


@pytest.mark.parametrize(
    "make_user",
    [
        lambda: StaffFactory(email="admin@kernova.example"),
        lambda: StaffFactory(is_superuser=True),
        lambda: make_internal_admin(is_staff=False),
        lambda: make_internal_admin(is_active=False),
    ],
    ids=["staff", "superuser", "not staff", "inactive"],
)
def test_the_admin_and_the_internal_api_require_the_internal_admin_permission(client, make_user):
    user = make_user()
    client.force_login(user)
    assert client.get("/admin/agents/agent/").url.startswith("/admin/login/")
    assert client.post("/api/internal").status_code in (401, 403)
    assert create_api_client(user=user).post("/api/internal").status_code == 403


def test_a_tenants_key_is_denied_the_admin_and_the_internal_api(api):
    assert (api.post("/api/internal").status_code, api.get("/admin/").status_code) == (403, 302)


def test_the_permission_may_come_from_a_group():
    user, group = StaffFactory(), Group.objects.create(name="operators")
    group.permissions.set(filter_internal_admin_permission())
    user.groups.add(group)
    assert is_internal_admin(user)


def test_a_login_needs_a_csrf_token_and_a_key_does_not(admin_user, internal_api):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(admin_user)
    assert browser.post("/api/internal").status_code == 403
    token = browser.get("/admin/").cookies["csrftoken"].value
    assert browser.generic("POST", "/api/internal", HTTP_X_CSRFTOKEN=token).json() == {"actor": "person"}
    assert internal_api.post("/api/internal").json() == {"actor": "key"}


def test_create_tenant_prints_a_working_key(client):
    output = run_json_command("create_tenant", "acme")
    assert ApiKey.objects.get(tenant=output["tenant_id"]).scopes == ["submit", "approve", "manage"]
    assert client.get("/api/v1/agents", HTTP_AUTHORIZATION=f"Bearer {output['api_key']}").json()["results"]


def test_create_admin_prints_a_working_login_and_key(client):
    output = run_json_command("create_admin", "ops")
    assert client.post("/api/internal", HTTP_AUTHORIZATION=f"Bearer {output['api_key']}").status_code == 200
    assert client.post("/admin/login/", {"username": "ops", "password": output["password"]}).url == "/admin/"


@pytest.mark.parametrize(
    ("command", "name", "expected_message"),
    [
        ("create_tenant", "acme", "already exists"),
        ("create_tenant", "a/b\udcff", "slug"),
        ("create_admin", "operator", "already exists"),
        ("create_admin", "two words", "username"),
    ],
    ids=range(4),
)
def test_a_command_error_names_the_invalid_input(tenant, admin_user, command, name, expected_message):
    with pytest.raises(CommandError, match=expected_message):
        run_json_command(command, name)
    assert (Tenant.objects.count(), ApiKey.objects.count()) == (1, 0)


def iterate_routes(patterns, prefix=""):
    for pattern in patterns:
        route = prefix + simplify_regex(str(pattern.pattern)).removeprefix("/")
        yield from iterate_routes(pattern.url_patterns, route) if isinstance(pattern, URLResolver) else [route]


def list_protected_urls(**path_values):
    """Return a URL for every admin and internal route except the login page, filled from `path_values`."""

    def fill_parameter(match):
        converter, name = match.groups()
        return str(path_values.get(name) or (uuid.UUID(int=1) if converter == "uuid" else 1))

    protected_routes = [
        route for route in iterate_routes(urls.urlpatterns) if route.startswith(("admin/", "api/v1/internal/"))
    ]
    return [
        "/" + re.sub(r"<(?:(\w+):)?(\w+)>", fill_parameter, route)
        for route in protected_routes
        if route != "admin/login/"
    ]


def is_access_denied(response):
    if response.request["PATH_INFO"].startswith("/api/"):
        return response.status_code in (401, 403)
    # An unauthenticated logout redirects to the index, which redirects to the login page.
    target = "/admin/" if response.request["PATH_INFO"] == "/admin/logout/" else "/admin/login/"
    return response.status_code == 302 and response.url.partition("?")[0] == target


@pytest.mark.parametrize("caller", ["anonymous", "tenant key", "staff login", "staff key", "InternalAdmin"])
def test_every_admin_and_internal_url_is_open_to_internal_admins_alone(caller, agent, api, admin_client):
    staff, staff_client = StaffFactory(is_superuser=True, email="admin@kernova.example"), Client()
    staff_client.force_login(staff)
    client = {
        "anonymous": Client(),
        "tenant key": api,
        "staff login": staff_client,
        "staff key": create_api_client(user=staff),
        "InternalAdmin": admin_client,
    }[caller]
    protected_urls = list_protected_urls(tenant_id=agent.tenant_id, agent_id=agent.pk, app_label="agents")
    assert {"/admin/routing/agentrouting/", "/admin/playground/", "/api/v1/internal/cooldowns"} < set(protected_urls)
    for url in protected_urls:
        if caller == "InternalAdmin":
            response = client.get(url)
            assert response.status_code in (200, 302, 400, 403, 404, 405), url
            assert not response.get("Location", "").startswith("/admin/login/"), url
            assert not (url.startswith("/api/") and response.status_code == 403), url
        else:
            for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
                assert is_access_denied(client.generic(method, url)), (method, url)

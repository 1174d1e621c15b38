from playwright.sync_api import expect

from tenants.accounts import start_erasure
from tenants.models import Tenant
from tests.service.factories import ACTOR, TenantFactory

URL = "/api/v1/internal/tenants"


def test_staff_find_a_tenants_id_by_page_or_by_slug(internal_api, tenant, other_tenant):
    first = internal_api.get(f"{URL}?limit=1").json()
    second = internal_api.get(first["next"]).json()
    assert [row["id"] for row in first["results"] + second["results"]] == [str(tenant.pk), str(other_tenant.pk)]
    assert [row["name"] for row in internal_api.get(f"{URL}?slug=globex").json()["results"]] == ["Globex"]


def test_the_admin_shows_each_tenants_state(admin_client, tenant):
    TenantFactory(name="Busy", paused=True)
    start_erasure(ACTOR, TenantFactory(slug="gone"), "gone")
    changelist = admin_client.get("/admin/tenants/tenant/").context["cl"]
    assert [changelist.model_admin.state(row) for row in changelist.result_list] == ["active", "paused", "erased"]
    paused_changelist = admin_client.get(
        "/admin/tenants/tenant/?paused__exact=1&erasure_started_at__isnull=True"
    ).context["cl"]
    assert [row.name for row in paused_changelist.result_list] == ["Busy"]


def test_a_new_tenant_has_a_daily_cap_of_100_dollars(tenant):
    assert (tenant.daily_cap_usd, tenant.monthly_cap_usd) == (100, None)


def test_a_command_reports_that_it_created_a_new_database(kernova, tmp_path):
    variables = {"DATABASE_URL": "", "KERNOVA_HOME": str(tmp_path / "elsewhere")}
    first, second = (kernova("create_tenant", slug, **variables).read_json_output() for slug in ("acme", "globex"))
    assert f"new database, {tmp_path / 'elsewhere'}" in first["notice"]
    assert "notice" not in second


def test_adding_a_tenant_redirects_to_the_api_key_form(admin_page):
    page = admin_page
    page.goto("/admin/tenants/tenant/add/")
    page.locator("#id_name").press_sequentially("Acme Tea")
    page.locator("[name=_save]").click()
    expect(page.get_by_text("Now give it an API key.")).to_be_visible()
    expect(page.locator("#id_tenant")).to_have_value(str(Tenant.objects.get(slug="acme-tea").pk))
    expect(page.get_by_text("Old token works until")).to_have_count(0)

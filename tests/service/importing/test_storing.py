import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from playwright.sync_api import expect

from agents.models import Product, Segment
from agents.models.records import RecordClock
from agents.records.importing import imports, matching, storing
from tenants import audit
from tenants.models import AuditEntry
from tests.service.factories import ProductFactory, create_api_client
from tests.service.importing.files import get_error_message, post_import
from tests.waiting import wait_until

PRODUCTS_CSV = "SKU,Name,Price,Colour\nK-1,Kettle,$40,red\nM-1,Mug,$8,blue\n"


def get_action_counts(response):
    return [response.json()[name] for name in ("created", "updated", "unchanged")]


def search_product_names(api, query):
    return [product["name"] for product in api.get("/api/v1/products", {"query": query}).json()["results"]]


def test_importing_again_updates_and_search_and_the_audit_log_follow(api, other_tenant):
    other_tenant_product = ProductFactory(tenant=other_tenant, sku="K-1", name="Theirs")
    assert search_product_names(api, "red") == []
    assert get_action_counts(post_import(api, PRODUCTS_CSV)) == [2, 0, 0]
    assert search_product_names(api, "red") == ["Kettle"]
    assert get_action_counts(post_import(api, PRODUCTS_CSV)) == [0, 0, 2]
    assert get_action_counts(post_import(api, PRODUCTS_CSV.replace("Kettle,$40,red", "Samovar,$40,green"))) == [0, 1, 1]
    assert (search_product_names(api, "red"), search_product_names(api, "green")) == ([], ["Samovar"])
    assert Product.objects.get(pk=other_tenant_product.pk).name == "Theirs"

    edit = AuditEntry.objects.get(action="updated", object_type="agents.product")
    assert (edit.before["name"], edit.after["name"], edit.actor_id) == ("Kettle", "Samovar", str(api.key.pk))
    assert [entry.after["created"] for entry in AuditEntry.objects.filter(action="imported").order_by("id")] == [
        2,
        0,
        0,
    ]


def test_the_report_gives_each_stored_records_id(api, tenant):
    ProductFactory(tenant=tenant, sku="M-1")
    rows = post_import(api, PRODUCTS_CSV + "P-1,Pan,$9,grey").json()["rows"]
    assert {row["record"]["sku"]: row["record"]["id"] for row in rows} == dict(Product.objects.values_list("sku", "id"))


def test_values_are_stored_exactly_as_the_api_stores_them(api):
    text = 'null 100% \\ "q" \'; ёж 茶 🫖\n\t{}'
    attributes = {text: [text, None, True, 1.5, 10**18, {}]}
    fields = {"name": "null", "sku": "1.0", "description": text, "category": "[]", "attributes": attributes}
    for price in ("99999999999.9999", "0.0001", None):
        row = fields | {"price": price, "archived": price is None}
        csv.writer(file := io.StringIO()).writerows([row, (row | {"attributes": json.dumps(attributes)}).values()])
        imported = post_import(api, file.getvalue()).json()["rows"][0]["record"]["id"]
        assert api.get(f"/api/v1/products/{imported}").json().items() >= row.items()
    edit = AuditEntry.objects.filter(action="updated").latest("id")
    assert (edit.before, edit.after) == ({"price": "0.0001", "archived": False}, {"price": None, "archived": True})
    assert (edit.object_id, edit.object_name) == (str(imported), "null")


def test_an_update_touches_only_the_files_columns(api, tenant):
    attributes = {"Colour": "red", "litres": 2, "lid": "yes", "origin": "Peru"}
    kettle = ProductFactory(tenant=tenant, sku="K-1", name="Kettle", category="Camp", currency="CAD")
    Product.objects.update(attributes=attributes, description="Old")
    assert get_action_counts(post_import(api, "SKU,Price,Description,colour,Litres,Lid\nK-1,$42.50,,green,2,")) == [
        0,
        1,
        0,
    ]
    kettle.refresh_from_db()
    assert (kettle.name, kettle.category, kettle.description) == ("Kettle", "Camp", "")
    assert (kettle.price, kettle.currency) == (Decimal("42.5"), "CAD")
    assert kettle.attributes == {"Colour": "green", "litres": 2, "origin": "Peru"}


def test_a_name_matches_unless_the_skus_differ(api, tenant):
    for name, sku in [("Café mug", ""), ("Cup", "C-1"), ("Pan", "P-1")]:
        ProductFactory(tenant=tenant, name=name, sku=sku)
    assert get_action_counts(post_import(api, "Name,SKU,Price\nCAFE\u0301\xa0MUG,M-1,1\nCup,C-2,2\nPan,,3")) == [
        1,
        2,
        0,
    ]
    rows = Product.objects.order_by("id").values_list("sku", "price")
    assert list(rows) == [("M-1", 1), ("C-1", None), ("P-1", 3), ("C-2", 2)]


def test_an_unarchived_record_is_preferred_and_an_archived_one_stays_archived(api, tenant):
    for sku, archived in [("K-1", True), ("K-1", False), ("M-1", True)]:
        ProductFactory(tenant=tenant, sku=sku, archived=archived)
    assert "left out of search: 1" in post_import(api, PRODUCTS_CSV).json()["notes"][-1]
    assert list(Product.objects.order_by("id").values_list("price", "archived")) == [(None, 1), (40, 0), (8, 1)]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("SKU,Name\nA,One\na,Two", "Line 3: The SKU “a” means the same record as line 2"),
        ("SKU,Name\n007,Cup\n,Cup", "Line 3: The name “Cup” means the same record as line 2"),
        ("Name\nNew\nTwin", "Line 3: Several stored records have the name “Twin”"),
        ("SKU,Name\n7,Cup", "“7” is stored as “007”"),
        ("SKU,Price\nZ,1", "No product has the SKU “Z”"),
    ],
)
def test_an_ambiguous_match_fails_the_import(api, tenant, content, expected_error):
    for name, sku in [("Twin", ""), ("Twin", ""), ("Cup", "007")]:
        ProductFactory(tenant=tenant, name=name, sku=sku)
    assert expected_error in get_error_message(post_import(api, content))
    assert Product.objects.count() == 3


def test_errors_are_listed_by_line_up_to_twenty(api):
    fields = post_import(api, "Name,Price\nFine,1\n" + "Bad,x\n" * 30).json()["error"]["fields"]
    assert list(fields) == [f"line {line}" for line in range(3, 23)]


def test_a_failure_while_storing_leaves_nothing(api, monkeypatch):
    monkeypatch.setattr(audit, "record_change", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        post_import(api, PRODUCTS_CSV)
    assert not Product.objects.exists()


def test_concurrent_imports_create_no_duplicates(transactional_db, api):
    def import_and_count(_):
        try:
            return post_import(api, PRODUCTS_CSV).json()["created"]
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(import_and_count, range(4))) == [0, 0, 0, 2]


def test_a_write_during_planning_is_neither_lost_nor_duplicated(api, tenant, monkeypatch):
    kettle, pan = (ProductFactory(tenant=tenant, sku=sku, attributes={}) for sku in ("K-1", "P-1"))

    def write_first(*arguments):
        kettle.attributes = {"lid": "yes"}
        kettle.save()
        pan.delete()
        ProductFactory(tenant=tenant, sku="M-1", name="Beaker")
        return storing.lock_records(*arguments)

    monkeypatch.setattr(imports, "lock_records", write_first)
    assert get_action_counts(post_import(api, PRODUCTS_CSV + "P-1,Pan,$9,grey")) == [1, 2, 0]
    assert list(Product.objects.order_by("id").values_list("name", "attributes")) == [
        ("Kettle", {"lid": "yes", "colour": "red"}),
        ("Mug", {"colour": "blue"}),
        ("Pan", {"colour": "grey"}),
    ]


def test_rows_are_planned_before_the_lock_is_taken(api, monkeypatch):
    def lock_and_forbid_planning(*arguments):
        monkeypatch.setattr(matching, "_build_change", lambda *_: pytest.fail("A row was planned under the lock."))
        return storing.lock_records(*arguments)

    post_import(api, PRODUCTS_CSV)
    monkeypatch.setattr(imports, "lock_records", lock_and_forbid_planning)
    assert get_action_counts(post_import(api, PRODUCTS_CSV.replace("$40", "$41") + "P-1,Pan,$9,grey")) == [1, 1, 1]


def test_queries_grow_by_the_batch_and_not_by_the_row(api, django_assert_max_num_queries):
    for price in (1, 2):
        with django_assert_max_num_queries(40):
            assert (
                post_import(api, "Name,Price\n" + "".join(f"Item {n},{price}\n" for n in range(400))).status_code == 200
            )


def test_a_dry_run_reports_and_stores_nothing(api):
    entries = AuditEntry.objects.count()
    upload = SimpleUploadedFile("segments.csv", b"Segment,Min age\nHikers,30")
    report = api.post("/api/v1/segments/import?dry_run=true", {"file": upload}, format="multipart").json()
    assert report["columns"] == {"Segment": "name", "Min age": "criteria.min_age"}
    assert report["rows"][0]["record"]["criteria"] == {"min_age": "30"}
    assert (report["created"], Segment.objects.count(), AuditEntry.objects.count()) == (1, 0, entries)


def test_a_request_that_is_not_one_file_with_known_options_is_refused(api, tenant):
    url, upload = "/api/v1/products/import", SimpleUploadedFile("list.csv", PRODUCTS_CSV.encode())
    for parts in [{"file": upload, "dry_run": "true"}, {"file": "list.csv"}, {}]:
        assert "Send one file" in get_error_message(api.post(url, parts, format="multipart"))
    assert "Send one file" in get_error_message(post_import(api, b""))
    assert "Unknown query parameter" in get_error_message(post_import(api, PRODUCTS_CSV, dryrun="true"))
    assert post_import(create_api_client(tenant, scopes=["submit"]), PRODUCTS_CSV).status_code == 403
    assert not Product.objects.exists()


def test_a_confirmation_holds_only_for_the_file_that_was_previewed(admin_client, tenant):
    def post(content, **fields):
        form = {"tenant": tenant.pk, "file": SimpleUploadedFile("list.csv", content), **fields}
        return admin_client.post("/admin/agents/segment/import/", form)

    fingerprint = post(b"Name\nHikers").context["fingerprint"]
    assert post(b"Name\nSailors", confirm=fingerprint).context["report"].dry_run
    assert not Segment.objects.exists()
    post(b"Name\nHikers", confirm=fingerprint)
    assert Segment.objects.get().name == "Hikers"


def test_staff_resolve_an_ambiguity_preview_and_confirm_in_a_browser(admin_page, tenant, tmp_path):
    page, file = admin_page, tmp_path / "list.csv"
    ProductFactory(tenant=tenant, sku="K-1", name="Kettle", price=40)
    file.write_text("Spring list\nSKU;Name;Price;Colour\nK-1;Kettle;45;red\nT-1;<b>Tent</b>;1.234;green\n")
    page.goto("/admin/agents/product/")
    page.get_by_role("link", name="Import").first.click()
    page.select_option("#id_tenant", label="Acme")
    page.set_input_files("#id_file", file)
    page.get_by_role("button", name="Preview").click()
    assert "“1.234”" in page.inner_text("#import-problems")
    assert page.input_value("#id_sheet") == ""

    page.select_option("#id_decimal", "comma")
    page.get_by_role("button", name="Preview").click()
    preview = page.inner_text("#import-preview")
    for expected_text in ("1 to create, 1 to update", "Colour → attributes.colour", "<b>Tent</b>", "1234.00", "40.00"):
        assert expected_text in preview
    assert Product.objects.count() == 1

    page.get_by_role("button", name="Import for Acme").click()
    page.get_by_text("1 created, 1 updated").wait_for()
    assert Product.objects.get(sku="T-1").price == 1234


def test_the_preview_button_is_disabled_while_the_page_loads(admin_page):
    blocked_routes = []
    admin_page.route("**/import.js", lambda route: blocked_routes.append(route))
    admin_page.goto("/admin/agents/product/import/", wait_until="commit")
    button = admin_page.get_by_role("button", name="Preview")
    assert button.is_disabled()

    blocked_routes[0].continue_()
    admin_page.wait_for_load_state()
    assert button.is_enabled()


@pytest.fixture
def page_with_file(admin_page, tenant):
    admin_page.clock.install()
    admin_page.goto("/admin/agents/product/import/")
    admin_page.set_input_files("#id_file", {"name": "list.csv", "mimeType": "text/csv", "buffer": b"Name\nKettle\n"})
    return admin_page


def test_the_page_waits_for_an_import_that_takes_minutes(page_with_file):
    page, blocked_routes = page_with_file, []
    page.route("**/import/", lambda route: blocked_routes.append(route))
    page.get_by_role("button", name="Preview").click()
    wait_until(lambda: page.title() and blocked_routes)
    page.clock.fast_forward("05:00")
    blocked_routes[0].continue_()
    assert "1 to create" in page.inner_text("#import-preview")


def test_the_page_reports_an_expired_session(page_with_file):
    page = page_with_file
    page.context.clear_cookies(name="sessionid")
    page.get_by_role("button", name="Preview").click()
    expect(page.locator("#import-result")).to_have_text("Your login has ended. Reload the page.")


def test_an_empty_escaped_sku_is_read_as_empty(api, tenant):
    ProductFactory(tenant=tenant, sku="M-1", name="Mug")
    assert get_action_counts(post_import(api, 'SKU,Name,Price\n="007",Kettle,1\n="",Mug,2\n')) == [1, 1, 0]


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has one lock.")
def test_a_record_that_is_added_as_an_import_takes_its_locks_is_locked_too(
    transactional_db, run_in_background, tenant, monkeypatch
):
    advance = RecordClock.advance_revision

    def insert_then_advance(*arguments):
        monkeypatch.undo()
        run_in_background(lambda: ProductFactory(tenant=tenant)).result()
        return advance(*arguments)

    monkeypatch.setattr(RecordClock, "advance_revision", insert_then_advance)
    with transaction.atomic():
        storing.lock_records(Product, tenant.pk)
        unlocked_rows = run_in_background(
            transaction.atomic(lambda: list(Product.objects.select_for_update(skip_locked=True)))
        )
        assert (unlocked_rows.result(), Product.objects.count()) == ([], 1)

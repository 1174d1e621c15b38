"""Cases for each API write, the most common admin forms, and imports."""

import csv
import io
import time
import uuid
from datetime import timedelta
from functools import partial

from django.utils import timezone
from openpyxl import Workbook

from agents.models import Approval, Product
from benchmarks.features.data import HOOK_SECRET, IMPORT_TENANT_ID, LARGE_TENANT_ID
from benchmarks.features.inputs import generate_phrases
from benchmarks.features.installation import require_success, send_request
from benchmarks.features.timing import Case
from routing.models import CooldownEntry
from tenants.models import AuditEntry, Tenant
from tests.service.factories import create_api_client
from webhooks.models import Callback, CallbackDelivery

_RECORDS = ("brands", "products", "segments", "playbooks", "strategies", "memories")
_build_write_case = partial(Case, "API, write")


def _generate_crud_cases(client, path, fields, change, actions=()):
    def create_object(suffix=""):
        name = {} if path.endswith("callbacks") else {"name": uuid.uuid4().hex}
        return (f"{path}/{send_request(client, 'post', path, name | fields).json()['id']}{suffix}",)

    display_path = path.replace(str(LARGE_TENANT_ID), "{id}")
    yield _build_write_case(f"POST {display_path}", create_object)
    yield _build_write_case(
        f"PATCH {display_path}/{{id}}", partial(send_request, client, "patch", body=change), create_object
    )
    yield _build_write_case(f"DELETE {display_path}/{{id}}", partial(send_request, client, "delete"), create_object)
    for action in actions:
        yield _build_write_case(
            f"POST {display_path}/{{id}}/{action}",
            partial(send_request, client, "post"),
            partial(create_object, f"/{action}"),
        )


def generate_collection_cases(site):
    disabled = {"enabled": False}
    server = ({"transport": site.transport}, disabled, ["disconnect"])
    collections = dict.fromkeys((*_RECORDS, "agents"), ({}, {"description": "Изменено"})) | {
        "secrets": ({"value": "the first value"}, {"value": "the second value"}),
        "webhooks": ({"secret": HOOK_SECRET}, disabled),
        "callbacks": ({"url": site.transport["url"], **disabled}, {"include_children": True}),
        "mcp-servers": server,
    }
    for name, arguments in collections.items():
        yield from _generate_crud_cases(site.api, f"/api/v1/{name}", *arguments)
    yield from _generate_crud_cases(site.internal, f"/api/v1/internal/tenants/{LARGE_TENANT_ID}/mcp-servers", *server)


def generate_action_cases(site):
    def create_approval(verb):
        approval_fields = {
            "tool": "product.delete",
            "arguments": {"id": 1},
            "expires_at": timezone.now() + timedelta(days=1),
        }
        waiting = Approval.objects.create(
            tenant_id=LARGE_TENANT_ID, task_id=site.submit_task()["id"], **approval_fields
        )
        return (f"/api/v1/approvals/{waiting.pk}/{verb}",)

    def create_failed_delivery():
        callback = Callback.objects.create(tenant_id=LARGE_TENANT_ID, url=site.transport["url"])
        delivery = CallbackDelivery.objects.create(callback=callback, event="task.failed", status="failed", body="{}")
        return (f"/api/v1/callbacks/{callback.pk}/deliveries/{delivery.pk}/resend",)

    def create_cooldown():
        CooldownEntry.objects.get_or_create(
            provider="xai", reason="rate_limit", defaults={"failures": 1, "until": time.time() + 60}
        )
        return ()

    post, internal = partial(send_request, site.api, "post"), partial(send_request, site.internal)
    policy = f"/api/v1/internal/tenants/{LARGE_TENANT_ID}/model-routing/{site.agent_with_all_tools.pk}"
    yield _build_write_case("PUT a routing policy", partial(internal, "put", policy, {"max_rounds": 50}))
    yield _build_write_case("POST a policy's revert", partial(internal, "post", f"{policy}/revert", {"version": 1}))
    yield _build_write_case(
        "DELETE the cooldowns", partial(internal, "delete", "/api/v1/internal/cooldowns"), create_cooldown
    )
    yield _build_write_case("POST /api/v1/tasks", site.submit_task)
    yield _build_write_case("POST a task's cancel", post, lambda: (f"/api/v1/tasks/{site.submit_task()['id']}/cancel",))
    for verb in ("approve", "deny"):
        yield _build_write_case(f"POST an approval's {verb}", post, partial(create_approval, verb))
    yield _build_write_case("POST a delivery's resend", post, create_failed_delivery)
    create_key_client = partial(create_api_client, Tenant.objects.get(pk=LARGE_TENANT_ID))
    yield _build_write_case(
        "POST /api/v1/key/rotate", send_request, lambda: (create_key_client(), "post", "/api/v1/key/rotate")
    )


def generate_admin_cases(site):
    def submit_form(path, fields):
        response = site.admin.post(
            f"/admin/agents/{path}/", {"tenant": LARGE_TENANT_ID, "name": uuid.uuid4().hex, **fields}
        )
        if response.status_code != 302:
            raise RuntimeError(f"The form answered {response.status_code}.")

    product = Product.objects.filter(tenant=LARGE_TENANT_ID).first().pk
    forms = {
        "Adding a product": ("product/add", {"currency": "EUR"}),
        "Editing a product": (f"product/{product}/change", {"currency": "EUR"}),
        "Adding an agent": ("agent/add", {"role": "general"}),
        "Starting a task": ("task/add", {"agent": LARGE_TENANT_ID, "goal": "Wait.", "priority": 2}),
    }
    yield from (Case("Admin, write", name, partial(submit_form, *form)) for name, form in forms.items())


def _generate_product_rows(count, markup):
    yield ["SKU", "Name", "Description", "Category", "Price", "Colour", "Weight"]
    texts = generate_phrases(20_011, seed=5)
    for n in range(count):
        name, description = texts[n % len(texts)], texts[n * 7 % len(texts)]
        price = round(n % 49_999 * 0.37 + markup, 2)
        yield [f"{n:07}", f"{name[:20]} {n}", f"{description} {n}", f"Range {n % 40}", price, f"tone {n % 12}", n]


def _as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _as_xlsx(rows):
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def generate_import_cases(site):
    """Yield the import cases. Each depends on the data that the previous one imported."""
    client, count = create_api_client(Tenant.objects.get(pk=IMPORT_TENANT_ID)), site.sizes["products"]

    def send_import(query, outcome, content):
        response = require_success(client.post(f"/api/v1/products/import?{query}", content, content_type="text/csv"))
        if response.json()[outcome] != count:
            raise RuntimeError(f"Not every row was {outcome}.")

    def reset_products():
        Product.objects.filter(tenant=IMPORT_TENANT_ID).delete()
        AuditEntry.objects.filter(tenant=IMPORT_TENANT_ID).exclude(actor_id="").delete()
        return (_as_csv(_generate_product_rows(count, 1)),)

    steps = {
        "CSV, all new": ("", "created", reset_products),
        "CSV, every price changed": ("", "updated", lambda: (_as_csv(_generate_product_rows(count, 2)),)),
        "xlsx, a preview": ("dry_run=true", "unchanged", lambda: (_as_xlsx(_generate_product_rows(count, 2)),)),
    }
    for name, (query, outcome, content) in steps.items():
        yield Case("Feature", f"Import: {name}", partial(send_import, query, outcome), content, runs=1)


def generate_write_cases(site):
    for generate_cases in (
        generate_collection_cases,
        generate_action_cases,
        generate_admin_cases,
        generate_import_cases,
    ):
        yield from generate_cases(site)

"""Cases for searches, tasks and periodic jobs."""

import hmac
import json
from functools import partial

from agents.execution.leases import claim_into_slot
from agents.execution.slots import SlotPool
from agents.mcp import tools as mcp_tools
from agents.models import Product, Task
from agents.records import search
from benchmarks.features.data import HOOK_SECRET, LARGE_TENANT_ID, LONG_TASK_ID
from benchmarks.features.inputs import generate_orders, generate_phrases
from benchmarks.features.installation import clear_queue, require_success, send_request
from benchmarks.features.timing import Case
from kernova_site.celery import app
from kernova_site.wiring import create_worker_timers
from runtime.security.redaction import Redactor
from runtime.tools import ranking

# One asks the providers for their models, and the other would delete what later cases read.
_EXCLUDED_JOBS = ("kernova.discover_models", "kernova.prune")


def generate_queue_cases(site):
    long_queue = partial(_fill_queue, site.sizes["queued tasks"])
    yield Case("Feature", "Submitting to a long queue", site.submit_task, long_queue)
    yield Case("Feature", "Claiming from a long queue", lambda: claim_into_slot(SlotPool()), long_queue)


def _fill_queue(count):
    queued_count = Task.objects.filter(status="queued").count()
    Task.objects.bulk_create(
        Task(tenant_id=LARGE_TENANT_ID, agent_id=LARGE_TENANT_ID, goal="Wait.") for _ in range(count - queued_count)
    )
    return ()


def generate_search_cases(site):
    def clear_indexes():
        search._indexes.clear()
        return ()

    def create_products():
        search_products()
        Product.objects.bulk_create(
            Product(tenant_id=LARGE_TENANT_ID, name=name) for name in generate_phrases(600, seed=4)
        )
        return ()

    query = {"query": f"{generate_phrases(1)[0]} green"}
    search_products = partial(send_request, site.api, "get", "/api/v1/products", query)
    yield Case("Feature", "Product search, a process's first", search_products, clear_indexes, runs=1)
    yield Case("Feature", "Product search", search_products)
    yield Case("Feature", "Product search after 600 writes", search_products, create_products)


def generate_task_cases(site):
    sizes, all_tools_fields = site.sizes, {"agent": str(site.agent_with_all_tools.pk)}

    def clear_tool_caches():
        mcp_tools._build_listing_tools.cache_clear()
        ranking._get_cached_text_index.cache_clear()
        return clear_queue()

    def build_case(name, *script, prepare=clear_queue, runs=2, **fields):
        return Case("Feature", name, partial(site.run_task, *script, **fields), prepare, runs)

    yield build_case("Task of one call, no records or servers", api=site.small_api)
    yield build_case("Task of one call, all records")
    yield build_case("Task that ranks all tools, a process's first", prepare=clear_tool_caches, **all_tools_fields)
    yield build_case("Task that ranks all tools", **all_tools_fields)
    yield build_case("Task that searches all tools 5 times", "finding", 5, **all_tools_fields)
    yield build_case("Task of many rounds", "rounds", sizes["rounds"], runs=1)
    yield build_case("Task with a large MCP result", "result", sizes["result bytes"], runs=1)
    yield build_case("The same, then 20 evidence reads", "paging", sizes["result bytes"], runs=1)
    yield build_case("Task with large tool arguments", "arguments", sizes["argument bytes"])


def generate_other_cases(site):
    def deliver_webhook(body):
        signature = hmac.digest(HOOK_SECRET.encode(), body, "sha256").hex()
        headers = {"x-hub-signature-256": f"sha256={signature}"}
        require_success(site.admin.post("/hooks/shop-1/orders", body, "application/json", headers=headers))

    def generate_json(size):
        return json.dumps(generate_orders(size), ensure_ascii=False)

    server = f"/api/v1/mcp-servers/{site.server}"
    preview = f"/api/v1/internal/tenants/{LARGE_TENANT_ID}/model-routing/{LARGE_TENANT_ID}/preview"
    tool_call = {"name": "shop_report", "arguments": {"bytes": 1_000}}
    redactor = Redactor(f"value-{number:020}" for number in range(20))
    cases = {
        "Webhook, 2 KB": (deliver_webhook, lambda: (generate_json(2_000).encode(),)),
        "Webhook, large": (deliver_webhook, lambda: (generate_json(site.sizes["body bytes"]).encode(),)),
        "MCP connect": (partial(send_request, site.api, "post", f"{server}/connect"),),
        "MCP call": (partial(send_request, site.api, "post", f"{server}/call", tool_call),),
        "Redaction of a large text": (redactor.redact_text, lambda: (generate_json(site.sizes["result bytes"]),)),
        "Policy preview": (
            partial(send_request, site.internal, "post", preview, {"loop": {"model": "claude-sonnet-5"}}),
        ),
        "Live task page, a poll": (
            partial(send_request, site.admin, "get", f"/admin/agents/task/{LONG_TASK_ID}/live/?after=0"),
        ),
    }
    yield from (Case("Feature", name, *parts) for name, parts in cases.items())


def generate_idle_cases(site):
    yield Case("Idle job", "Idle: claim_into_slot", lambda: claim_into_slot(SlotPool()), clear_queue)
    for timer in create_worker_timers():
        yield Case("Idle job", f"Idle: {timer.name}", timer.function)
    app.loader.import_task_module("kernova_site.tasks")
    for name in app.conf.beat_schedule:
        if name not in _EXCLUDED_JOBS:
            yield Case("Idle job", f"Idle: {name}", app.tasks[name].run)


def generate_work_cases(site):
    for generate_cases in (
        generate_task_cases,
        generate_search_cases,
        generate_queue_cases,
        generate_other_cases,
        generate_idle_cases,
    ):
        yield from generate_cases(site)

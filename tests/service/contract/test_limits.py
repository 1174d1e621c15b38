"""Every field of the API and the admin has a size limit. New endpoints and forms are discovered automatically."""

import json
import re
import tracemalloc
from contextlib import ExitStack
from unittest.mock import AsyncMock

import pytest
from django import forms
from django.apps import apps
from django.contrib import admin
from django.db import connection
from django.http import QueryDict
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from agents.admin.record_import import ImportForm
from agents.api import tasks as task_views
from agents.models import Task
from common.api import large_bodies
from common.json_values import MAX_FIELD_CHARACTERS, parse_json
from tenants import audit
from tests.service.contract.test_isolation import (  # noqa: F401
    ApiRequest,
    build_valid_request,
    get_body_schema,
    list_operations,
    schema,
)
from tests.service.factories import ACTOR
from tests.service.tools.helpers import build_http_transport, register_server

OVERSIZED_TEXT = "a" * 250_000
MEBIBYTE = 1024 * 1024
# Pages with a form that no model's list, add or change page shows.
EXTRA_ADMIN_PATHS = [
    "/admin/agents/agent/{agents}/tools/",
    "/admin/agents/product/import/",
    "/admin/agents/task/{tasks}/live/?after=0",
    "/admin/analytics/cache-misses/",
    "/admin/password_change/",
    "/admin/auth/user/{user}/password/",
    "/admin/tenants/tenant/{tenants}/erase/",
]


def build_oversized_values(field_schema):
    match field_schema.get("type"):
        case "object":
            return [{"key": OVERSIZED_TEXT}]
        case "array":
            return [[OVERSIZED_TEXT], ["task.completed"] * 1_000]
        case "integer":
            return [10**30]
        case "number":
            # `wait`, the only one, is clamped.
            return []
    return [OVERSIZED_TEXT]


def iterate_fields(schema, operation):  # noqa: F811
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "query":
            yield "query", parameter["name"], parameter["schema"]
    for name, field_schema in get_body_schema(schema, operation).get("properties", {}).items():
        yield "body", name, field_schema


@pytest.mark.parametrize("internal", [False, True], ids=["tenant", "internal"])
def test_every_api_field_refuses_an_oversized_value_by_name(
    schema,  # noqa: F811
    populate_tenant,
    notes,
    api,
    internal_api,
    internal,
):
    ids, failures, request_count = populate_tenant(api, "acme"), [], 0
    path_ids = {"tenant_id": ids["tenants"], "agent_id": ids["agents"], "id": ids["mcp-servers"]}

    for template, method, operation in list_operations(schema, internal=internal):
        if internal:
            own_id = ids["provider-keys"] if "/credentials/" in template else ids["tenants"]
            request = ApiRequest(
                method, template, path_ids | ({} if "{tenant_id}" in template else {"id": own_id}), {}, {}
            )
        else:
            request = build_valid_request(schema, template, method, operation, ids, notes)
        for location, name, field_schema in iterate_fields(schema, operation):
            for value in build_oversized_values(field_schema):
                status, text = request.with_value(location, name, value).send_and_roll_back(
                    internal_api if internal else api
                )
                fields = json.loads(text)["error"].get("fields", {}) if status == 400 else {}
                if not any(path.startswith(name) for path in fields) or len(text) > 20_000:
                    failures.append(f"{method} {template}, {name} in the {location}: {status} {text[:100]}")
                request_count += 1

    assert not failures, "\n".join(failures)
    assert request_count > 50


def test_the_schema_states_the_limit_of_every_text_and_list(schema):  # noqa: F811
    unbounded = [
        f"{method} {template}: {name}"
        for internal in (False, True)
        for template, method, operation in list_operations(schema, internal=internal)
        for _, name, field_schema in iterate_fields(schema, operation)
        if field_schema.get("type") in ("string", "array")
        and not field_schema.keys() & {"maxLength", "maxItems", "enum", "format"}
    ]

    assert not unbounded, unbounded


@pytest.mark.parametrize(("excess", "expected_status"), [(0, 202), (1, 400)])
def test_a_context_may_reach_its_limit_exactly(api, excess, expected_status):
    context = {"k": "é" * (MAX_FIELD_CHARACTERS - len('{"k":""}') + excess)}

    assert api.post("/api/v1/tasks", {"goal": "Go.", "context": context}).status_code == expected_status


def test_a_large_inline_image_is_still_accepted(api):
    image = "data:image/png;base64," + "AAAA" * MEBIBYTE

    assert api.post("/api/v1/tasks", {"goal": "Go.", "images": [image]}).status_code == 202


def test_the_largest_valid_object_fields_fit_in_one_body(api):
    densest = {"k": [0] * ((MAX_FIELD_CHARACTERS - 10) // 2)}
    body = {"name": "new", "config": densest, "instructions": '{[",\\' * 20_000}

    assert api.post("/api/v1/agents", body).status_code == 201


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("item", ["{}", "[[[[[[[[]]]]]]]]", '"\\"∀"', "1.5"])
def test_a_body_of_too_many_values_is_refused_before_they_are_built(api, item, encoding):
    items = f"{item}," * (4 * MEBIBYTE // (len(item) + 1))
    body = f'{{"goal": "Go.", "context": {{"k": [{items}0]}}}}'.encode(encoding)
    api.get("/api/v1/tasks")

    tracemalloc.start()
    try:
        response = api.generic("POST", "/api/v1/tasks", body, content_type="application/json")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")
    assert "values" in response.json()["error"]["message"]
    # The test client holds a copy of the body too.
    assert peak_bytes < 6 * len(body)


def test_punctuation_inside_strings_is_not_counted_as_values():
    value = ['\\",[{' * 100, "\\", ",,,"]

    assert parse_json(json.dumps(value), max_values=3) == value
    with pytest.raises(ValueError, match="more than 3 values"):
        parse_json(json.dumps([*value, 0]), max_values=3)


def test_no_list_or_page_loads_a_stored_context(populate_tenant, api, admin_client):
    """Tasks that were stored before `context` had a limit can hold 20 MiB of it each."""
    ids = populate_tenant(api, "acme")
    task_path = f"/api/v1/tasks/{ids['tasks']}"
    api_paths = ["/api/v1/tasks", "/api/v1/trajectories", "/api/v1/approvals", task_path, f"{task_path}/children"]
    admin_paths = [
        *("/admin/", f"/admin/agents/task/{ids['tasks']}/change/", f"/admin/analytics/llmcall/?task={ids['tasks']}"),
        *(
            reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
            for model in get_admin_models()
        ),
    ]
    context_column = f'"{Task._meta.db_table}"."context"'
    loading_paths = []

    for client, paths in (
        (api, [*api_paths, f"/api/v1/tasks/{ids['finished_task']}?wait=1"]),
        (admin_client, admin_paths),
    ):
        for path in paths:
            with CaptureQueriesContext(connection) as queries:
                assert client.get(path, follow=True).status_code == 200, path
            loading_paths += [path] * any(context_column in query["sql"] for query in queries)

    assert not loading_paths, loading_paths


def get_admin_models():
    return [model for model in apps.get_models() if admin.site.is_registered(model)]


def test_every_text_field_of_the_admin_refuses_an_oversized_value(
    populate_tenant, api, admin_client, admin_user, client, monkeypatch
):
    ids, forms_by_class = populate_tenant(api, "acme"), {}
    original_init = forms.BaseForm.__init__

    def record_form(form, *args, **kwargs):
        original_init(form, *args, **kwargs)
        forms_by_class[type(form)] = form

    monkeypatch.setattr(forms.BaseForm, "__init__", record_form)
    client.get("/admin/login/")
    for model in get_admin_models():
        prefix = f"/admin/{model._meta.app_label}/{model._meta.model_name}"
        admin_client.get(f"{prefix}/", follow=True)
        admin_client.get(f"{prefix}/add/")
        if row := model._default_manager.first():
            admin_client.get(f"{prefix}/{row.pk}/change/", follow=True)
    for path in EXTRA_ADMIN_PATHS:
        assert admin_client.get(path.format(**ids, user=admin_user.pk), follow=True).status_code == 200, path

    accepted, field_count = [], 0
    # The import form passes its text fields to the API's serializer, which the tests above cover.
    del forms_by_class[ImportForm]
    for form in list(forms_by_class.values()):
        for name, field in list(form.fields.items()):
            if isinstance(field, forms.CharField) and not field.disabled and "ChangeList" not in type(form).__name__:
                value = json.dumps({"key": OVERSIZED_TEXT}) if isinstance(field, forms.JSONField) else OVERSIZED_TEXT
                form.data, form.is_bound = QueryDict(f"{name}={value}"), True
                form.__dict__.pop("changed_data", None)
                form.full_clean()
                if not re.search(r"at most|valid", " ".join(form.errors.get(name, ()))):
                    accepted.append(f"{type(form).__name__}.{name}")
                field_count += 1

    assert not accepted, " ".join(accepted)
    assert field_count > 50


def test_an_oversized_admin_search_is_a_bad_request(admin_client):
    assert admin_client.get("/admin/agents/product/", {"q": "a " * 2_000}).status_code == 400


def test_the_audit_list_shows_changes_without_loading_the_arguments_of_calls(admin_client, agent):
    audit.update_instance(ACTOR, agent, {"role": "analyst"})
    audit.record_change(ACTOR, "called", agent, after={"arguments": OVERSIZED_TEXT})

    response = admin_client.get("/admin/tenants/auditentry/")

    assert OVERSIZED_TEXT not in repr([vars(entry) for entry in response.context["cl"].result_list])
    assert re.search(r">\s*role\s*<", response.text)


def count_free_slots():
    with ExitStack() as stack:
        free_count = 0
        while large_bodies._slots.acquire(blocking=False):
            stack.callback(large_bodies._slots.release)
            free_count += 1
        return free_count


def test_a_large_body_holds_a_slot_while_it_is_stored_but_not_while_it_waits(api, web_client, notes, monkeypatch):
    free_counts, original_submit = {}, task_views.submit_task

    def record_free_slots(step):
        free_counts[step] = count_free_slots()

    monkeypatch.setattr(
        task_views,
        "submit_task",
        lambda *args, **kwargs: record_free_slots("store") or original_submit(*args, **kwargs),
    )
    monkeypatch.setattr(
        task_views, "wait_until_final_or_blocked", AsyncMock(side_effect=lambda *_: record_free_slots("wait"))
    )
    notes.call_hooks["add"] = lambda: record_free_slots("MCP call")
    padded_call = json.dumps({"name": "add", "arguments": {"text": "a"}}) + " " * MEBIBYTE

    image = "data:image/png;base64," + "AAAA" * MEBIBYTE
    web_client.post("/api/v1/tasks?wait=1", json={"goal": "Go.", "images": [image]})
    api.post(f"{register_server(api, build_http_transport(notes))}/call", padded_call, content_type="application/json")
    assert api.post("/api/v1/tasks", {"goal": "a" * 2 * MEBIBYTE}).status_code == 400
    record_free_slots("refused")

    slot_count = large_bodies.MAX_CONCURRENT_LARGE_BODIES
    assert free_counts == {"store": slot_count - 1, "wait": slot_count, "MCP call": slot_count, "refused": slot_count}


def test_a_tenants_large_body_delays_only_its_own_next_one(run_in_background, api, other_api, tenant):
    body = {"goal": "Go.", "images": ["data:image/png;base64," + "AAAA" * MEBIBYTE]}

    with large_bodies.acquire_large_body_slot(tenant.pk, MEBIBYTE):
        own_request = run_in_background(api.post, "/api/v1/tasks", body)
        assert run_in_background(other_api.post, "/api/v1/tasks", body).result(timeout=30).status_code == 202
        assert not own_request.done()

    assert own_request.result().status_code == 202


def test_refused_bodies_do_not_accumulate_in_memory(api):
    body = json.dumps({"goal": "Go.", "context": {"k": "\N{GRINNING FACE}" + "a" * 16 * MEBIBYTE}}).encode()
    retained_bytes = []

    tracemalloc.start()
    try:
        for _ in range(6):
            assert api.generic("POST", "/api/v1/tasks", body, content_type="application/json").status_code == 400
            retained_bytes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()

    assert max(retained_bytes) < 10 * len(body)

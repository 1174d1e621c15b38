"""A case for every URL in the URL configuration that answers GET, with each of its filters."""

import re
from functools import partial
from itertools import product

from django.apps import apps
from django.contrib import admin
from django.urls import get_resolver
from django.utils.http import urlencode
from rest_framework.serializers import BooleanField, ChoiceField

from agents.models import Agent, Approval, McpServer, Task
from benchmarks.features.data import LARGE_TENANT_ID, LONG_TASK_ID, SMALL_TENANT_ID
from benchmarks.features.installation import require_success
from benchmarks.features.timing import Case
from tenants.models import Tenant
from webhooks.models import Callback, Webhook

_PARAMETER = re.compile(r"\(\?P<(\w+)>[^)]*\)|<(?:\w+:)?(\w+)>")
# Django's redirects, URLs that take only POST or other credentials, and one that repeats `admin/`.
_EXCLUDED_ROUTES = re.compile(
    r"^$|^hooks/|^metrics|^admin/(r/|logout|autocomplete|\^|\(\?P<url)|<path:object_id>/$|/live/$"
)
_OWN_IDS = {
    Tenant: LARGE_TENANT_ID,
    Agent: LARGE_TENANT_ID,
    Webhook: LARGE_TENANT_ID,
    Callback: LARGE_TENANT_ID,
    Task: LONG_TASK_ID,
}
_QUERY_VALUES = {"agent": LARGE_TENANT_ID, "conversation_id": "chat-1", "task": LONG_TASK_ID, "query": "AB-77 green"}


def iterate_routes(patterns=None, prefix=""):
    for pattern in get_resolver().url_patterns if patterns is None else patterns:
        if hasattr(pattern, "url_patterns"):
            yield from iterate_routes(pattern.url_patterns, prefix + str(pattern.pattern))
        elif not _EXCLUDED_ROUTES.search(route := prefix + str(pattern.pattern)):
            yield route, pattern.callback


def _get_model(route, view, admin_models):
    queryset = getattr(getattr(view, "cls", None), "queryset", None)
    return admin_models.get("/".join(route.split("/")[1:3])) if queryset is None else queryset.model


def _build_url(route, model, site):
    fixed_values = {
        "tenant_id": LARGE_TENANT_ID,
        "agent_id": LARGE_TENANT_ID,
        "name": "shop_report",
        "id": site.operator.pk,
    }
    own_ids = _OWN_IDS | {McpServer: site.server}

    def get_parameter_value(parameter):
        if (name := parameter[1] or parameter[2]) in fixed_values:
            return str(fixed_values[name])
        rows = model._base_manager.filter(tenant=LARGE_TENANT_ID) if model is Approval else model._base_manager
        return str(own_ids.get(model) or rows.values_list("pk", flat=True).first())

    return "/" + _PARAMETER.sub(get_parameter_value, route).replace("^", "").replace("$", "")


def _build_api_queries(view):
    """Return query strings: each filter alone, and each choice with each other filter except the search."""
    serializers = getattr(view.cls, "query_serializers", {})
    action = getattr(view, "actions", {}).get("get", "get")
    fields = serializers[action]().fields if action in serializers else {}
    choices = [
        {name: choice} for name, field in fields.items() if isinstance(field, ChoiceField) for choice in field.choices
    ]
    choices += [{name: "true"} for name, field in fields.items() if isinstance(field, BooleanField)]
    value_filters = [{name: value} for name, value in _QUERY_VALUES.items() if name in fields]
    pairs = [first | second for first, second in product(value_filters, choices) if "query" not in first]
    return [urlencode(parameters) for parameters in (*choices, *value_filters, *pairs)]


def _build_admin_queries(url, response):
    """Return query strings: each choice alone, within the large tenant and within a small one."""
    changelist = (getattr(response, "context_data", None) or {}).get("cl")
    if changelist is None:
        reports = ["format=csv"] if re.search("/(usage|cacheefficiency)/$", url) else []
        reports += [
            f"tenant={filter_spec}"
            for filter_spec in (LARGE_TENANT_ID, SMALL_TENANT_ID)
            if re.search(r"/analytics/[\w-]+/$", url)
        ]
        reports += [f"only={kind}" for kind in ("failed", "fallback", "unknown") if url.endswith("/llmcall/")]
        return reports + (["show=past"] if url.endswith("/approval/") else [])
    owners, choices = [""], [""]
    for tenant_id in changelist.filter_specs:
        if getattr(tenant_id, "field_path", "").endswith("tenant"):
            owners += [f"{tenant_id.lookup_kwarg}={tenant}" for tenant in (LARGE_TENANT_ID, SMALL_TENANT_ID)]
        else:
            choices += [
                choice["query_string"][1:] for choice in tenant_id.choices(changelist) if choice["query_string"][1:]
            ]
    searches = ["q=zeppelin"] if changelist.search_fields else []
    return ["&".join(filter(None, pair)) for pair in product(owners, choices) if any(pair)] + searches


def _format_case_name(route, query):
    plain = _PARAMETER.sub("{id}", route).replace("^", "").replace("$", "")
    query = (
        query.replace(str(LARGE_TENANT_ID), "LARGE")
        .replace(str(SMALL_TENANT_ID), "SMALL")
        .replace(str(LONG_TASK_ID), "ID")
    )
    return f"GET /{plain}{query and '?'}{query.replace('__id__exact', '').replace('__exact', '')}"


def generate_page_cases(site, is_selected):
    registered_models = filter(admin.site.is_registered, apps.get_models())
    admin_models = {f"{model._meta.app_label}/{model._meta.model_name}": model for model in registered_models}
    for route, view in iterate_routes():
        is_api = route.startswith("api/v1/")
        if not is_selected(_format_case_name(route, "")) or "get" not in getattr(view, "actions", ["get"]):
            continue
        client = site.internal if "/internal/" in route else site.api if is_api else site.admin
        url = _build_url(route, _get_model(route, view, admin_models), site)
        response = client.get(url)
        # An action that takes only POST, or the page for adding to a read-only log.
        status = response.status_code
        if status == 405 or (status == 403 and not is_api) or (status == 404 and route.endswith("/add/")):
            continue
        for query in ["", *(_build_api_queries(view) if is_api else _build_admin_queries(url, response))]:
            group = "API" if is_api else "Admin" if route.startswith("admin/") else "Other"
            kind = "search" if re.match("q=|query=", query) else "filtered" if query else "read"
            # One run, since the page has just been loaded and there are hundreds. A search gets two: the first builds
            # its index.
            runs = 2 if query.startswith("query=") else 1
            yield Case(
                f"{group}, {kind}",
                _format_case_name(route, query),
                partial(_load_page, client, f"{url}?{query}"),
                runs=runs,
            )


def _load_page(client, url):
    require_success(client.get(url))

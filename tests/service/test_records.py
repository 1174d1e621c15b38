import pytest

from agents.models.records import RECORD_MODELS, Product
from agents.records.tools import RECORD_TOOLS
from runtime.tools.base import Effect, ToolContext, ToolError
from tenants.models import AuditEntry
from tests.service.factories import ProductFactory

TOOLS = {tool.name: tool for tool in RECORD_TOOLS}
PATHS = ["brands", "products", "segments", "playbooks", "strategies", "memories"]
BAD_FIELDS = [
    ("product", "name", ""),
    ("product", "price", -1),
    ("product", "price", "NaN"),
    ("product", "price", 1e300),
    ("product", "price", 0.00001),
    ("product", "price", True),
    ("product", "currency", "euro"),
    ("product", "attributes", ["red"]),
    ("product", "tenant", "other"),
    ("strategy", "status", "final"),
    ("strategy", "review_by", "2027-02-30"),
    ("memory", "description", "x" * 20_001),
]


def call_tool(tenant, tool, /, **arguments):
    return TOOLS[tool].run(arguments, ToolContext(tenant_id=str(tenant.pk), task_id="task-1"))


@pytest.mark.parametrize("path", PATHS)
def test_record_crud_works_for_its_own_tenant_only(api, other_api, path):
    url = f"/api/v1/{path}"
    created = api.post(url, {"name": "Autumn launch"})
    assert created.status_code == 201
    detail_url = f"{url}/{created.json()['id']}"

    other_tenant_replies = [
        other_api.get(detail_url),
        other_api.patch(detail_url, {"name": "x"}),
        other_api.delete(detail_url),
    ]
    assert [reply.status_code for reply in other_tenant_replies] == [404, 404, 404]
    assert other_api.get(url).json()["results"] == other_api.get(url, {"query": "autumn"}).json()["results"] == []

    assert api.get(url, {"query": "autumn"}).json() == {"results": [created.json()], "next": None}
    archived = api.patch(detail_url, {"archived": True}).json()
    assert api.get(url).json()["results"] == api.get(url, {"query": "autumn"}).json()["results"] == []
    assert api.get(url, {"archived": "true"}).json()["results"] == [archived]
    assert api.delete(detail_url).status_code == 204
    actions = AuditEntry.objects.filter(object_name="Autumn launch").order_by("id").values_list("action", flat=True)
    assert list(actions) == ["created", "updated", "deleted"]


@pytest.mark.parametrize(
    ("price", "expected"),
    [(19.99, "19.99"), (20, "20.00"), ("0.125", "0.125"), ("99999999999.9999", "99999999999.9999")],
)
def test_a_price_is_kept_exactly(api, price, expected):
    created = api.post("/api/v1/products", {"name": "Mug", "price": price}).json()
    assert created["price"] == api.get(f"/api/v1/products/{created['id']}").json()["price"] == expected


@pytest.mark.parametrize(("review_by", "stale"), [(None, False), ("2001-01-01", True), ("2999-01-01", False)])
def test_a_strategy_is_stale_after_its_review_date(api, review_by, stale):
    assert api.post("/api/v1/strategies", {"name": "Q1", "review_by": review_by}).json()["stale"] is stale


@pytest.mark.parametrize(("kind", "field", "value"), BAD_FIELDS, ids=lambda value: str(value)[:12])
def test_the_api_and_the_tools_refuse_the_same_input(api, tenant, kind, field, value):
    [model] = [model for model in RECORD_MODELS if model.kind == kind]
    body = {"name": "Thing", field: value}
    assert list(api.post(f"/api/v1/{model._meta.verbose_name_plural}", body).json()["error"]["fields"]) == [field]
    with pytest.raises(ToolError, match=field):
        call_tool(tenant, f"{kind}.create", **body)
    assert not model.objects.exists()


@pytest.mark.parametrize("kind", [model.kind for model in RECORD_MODELS])
def test_write_tools_return_short_results_and_audit_the_task_as_actor(tenant, kind):
    result = call_tool(tenant, f"{kind}.create", name="First\x00")
    pk = result["id"]
    assert result == {"status": "created", "id": pk}
    assert call_tool(tenant, f"{kind}.update", id=pk, description="Second") == {"status": "updated", "id": pk}
    record = call_tool(tenant, f"{kind}.get", id=pk)
    assert (record["name"], record["description"]) == ("First\ufffd", "Second")
    assert call_tool(tenant, f"{kind}.search", query="second") == call_tool(tenant, f"{kind}.search") == [record]
    assert call_tool(tenant, f"{kind}.archive", id=pk) == {"status": "archived", "id": pk}
    assert call_tool(tenant, f"{kind}.get", id=pk)["archived"] is True
    assert call_tool(tenant, f"{kind}.delete", id=pk) == {"status": "deleted", "id": pk}
    entries = AuditEntry.objects.filter(tenant=tenant, actor_kind="tool", actor_id="task-1").order_by("id")
    assert [entry.action for entry in entries] == ["created", "updated", "archived", "deleted"]


@pytest.mark.parametrize("action", ["get", "update", "archive", "delete"])
def test_a_tool_cannot_reach_another_tenants_record(tenant, other_tenant, action):
    product = ProductFactory(tenant=other_tenant)
    for pk in (product.pk, 10**30):
        with pytest.raises(ToolError, match=f"No product has id {pk}"):
            call_tool(tenant, f"product.{action}", id=pk)
    assert Product.objects.get().revision == product.revision


def test_an_update_without_changes_is_an_error(tenant):
    with pytest.raises(ToolError, match="at least one field"):
        call_tool(tenant, "product.update", id=ProductFactory(tenant=tenant).pk)


def test_search_previews_long_text_and_leaves_out_empty_fields(tenant):
    product = ProductFactory(tenant=tenant, name="Sample", description="word " * 500, price=0)
    [hit] = call_tool(tenant, "product.search", query="sample")
    assert len(hit.pop("description")) == 300
    assert hit == {"id": product.pk, "name": "Sample", "price": 0, "currency": "USD"}
    assert call_tool(tenant, "product.get", id=product.pk)["description"] == product.description


def test_tools_declare_their_effects_and_usable_schemas():
    effects = {"get": Effect.READ, "search": Effect.READ, "delete": Effect.DESTRUCTIVE}
    assert len(TOOLS) == 36
    for name, tool in TOOLS.items():
        kind, action = name.split(".")
        assert tool.effect is effects.get(action, Effect.WRITE)
        assert tool.reusable == (kind in ("brand", "product", "segment") and action in ("get", "search"))
        assert tool.local
        assert tool.schema

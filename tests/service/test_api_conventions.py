import base64
import json

import pytest
from django.core.management import call_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rest_framework import serializers

from agents.api.agents import AgentField, AgentViewSet
from agents.models import Product
from common.api.errors import build_validation_error
from common.api.serializers import StrictSerializer
from common.errors import RateLimited
from tests.service.factories import AgentFactory, ProductFactory

URL = "/api/v1/products"


def post_raw(api, body, content_type="application/json", url=URL):
    return api.generic("POST", url, body, content_type=content_type)


def get_status_and_code(response):
    assert response.json().keys() == {"error"}
    return response.status_code, response.json()["error"]["code"]


def build_nested_body(depth):
    return '{"name": "x", "attributes": ' + '{"a":' * (depth - 1) + "1" + "}" * depth


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ('{"name": ', "line 1 column 10"),
        ("[]", "JSON object"),
        ("null", "JSON object"),
        ('{"price": NaN}', "finite"),
        ('{"price": 1e999}', "finite"),
        ('{"price": ' + "9" * 5_000 + "}", "digits"),
        (b'{"name": "\xff"}', "utf-8"),
        (build_nested_body(33), "32 levels"),
        ("[" * 100_000, "32 levels"),
    ],
    ids=range(9),
)
def test_a_malformed_body_is_refused_with_its_cause(api, body, expected_message):
    response = post_raw(api, body)
    assert get_status_and_code(response) == (400, "invalid_json")
    assert expected_message in response.json()["error"]["message"]


def test_the_deepest_allowed_body_is_stored(api):
    assert post_raw(api, build_nested_body(32)).status_code == 201


def test_every_error_response_has_the_same_shape(api, client):
    assert get_status_and_code(client.get(URL)) == (401, "unauthenticated")
    assert (
        get_status_and_code(api.get("/api/v1/nothing")) == get_status_and_code(api.get(f"{URL}/")) == (404, "not_found")
    )
    assert get_status_and_code(api.put(URL, {})) == (405, "method_not_allowed")
    assert get_status_and_code(post_raw(api, " " * (20 * 1024 * 1024 + 1))) == (413, "too_large")
    assert get_status_and_code(post_raw(api, "name=x", "application/x-www-form-urlencoded")) == (
        415,
        "unsupported_media_type",
    )
    assert get_status_and_code(post_raw(api, "")) == (400, "invalid_input")
    assert get_status_and_code(api.get(f"{URL}?{'a=1&' * 2_000}")) == (400, "bad_request")
    assert get_status_and_code(api.get(URL, HTTP_HOST="elsewhere.example")) == (400, "unknown_host")


@pytest.mark.parametrize(
    ("error", "expected", "retry_after"),
    [
        (RuntimeError("private detail"), (500, "server_error"), None),
        (RateLimited("Wait.", code="queue_full", retry_after=7), (429, "queue_full"), "7"),
    ],
)
def test_a_service_exception_becomes_an_error_response(api, monkeypatch, error, expected, retry_after):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(AgentViewSet, "save_instance", raise_error)
    api.raise_request_exception = False
    response = api.post("/api/v1/agents", {"name": "x"})
    assert (get_status_and_code(response), response.get("Retry-After")) == (expected, retry_after)
    assert b"private detail" not in response.content


def test_unstorable_characters_are_replaced_but_their_literal_escapes_are_kept(api):
    body = r'{"name": "a\u0000b\ud800", "description": "\\u0000 😀", "attributes": {"\u0000": ["\udfff"]}}'
    assert post_raw(api, body.encode()).status_code == 201
    stored = Product.objects.values_list("name", "description", "attributes").get()
    assert stored == ("a\ufffdb\ufffd", r"\u0000 😀", {"\ufffd": ["\ufffd"]})


@pytest.mark.parametrize("path", ["products", "agents", "secrets"])
@pytest.mark.parametrize("pk", ["%00", "%ED%A0%80", "9" * 40, "-1", "x"])
def test_an_impossible_id_is_not_found(api, path, pk):
    assert get_status_and_code(api.get(f"/api/v1/{path}/{pk}")) == (404, "not_found")


def test_nul_in_a_query_string_finds_nothing(api):
    assert api.get("/api/v1/agents?name=%00").json()["results"] == api.get(f"{URL}?query=%00").json()["results"] == []


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("page=2", "page"),
        ("format=json", "format"),
        ("limit=0", "limit"),
        ("limit=201", "limit"),
        ("limit=1&limit=2", "limit"),
        ("archived=perhaps", "archived"),
        ("archived=true&query=x", "archived"),
        ("cursor=x", "cursor"),
        (f"cursor={base64.b64encode(b'p=%00').decode()}", "cursor"),
    ],
)
def test_a_bad_query_parameter_is_named(api, query, field):
    assert list(api.get(f"{URL}?{query}").json()["error"]["fields"]) == [field]


@pytest.mark.parametrize(("path", "factory"), [("products", ProductFactory), ("agents", AgentFactory)])
def test_pagination_returns_each_row_once_while_rows_are_added(api, tenant, path, factory):
    factory.create_batch(5, tenant=tenant)
    expected = api.get(f"/api/v1/{path}").json()["results"]
    rows, url = [], f"/api/v1/{path}?limit=2"
    while url:
        page = api.get(url).json()
        rows, url = rows + page["results"], page["next"]
        factory(tenant=tenant)
    assert rows == expected


def test_an_id_in_a_body_must_be_the_tenants_own(tenant, other_tenant, agent):
    class Body(StrictSerializer):
        agent = AgentField()

    def is_accepted(value):
        return Body(data={"agent": value}, context={"tenant": tenant}).is_valid()

    assert is_accepted(str(agent.pk))
    deleted = AgentFactory(tenant=tenant, deleted_at=agent.created_at)
    assert not any(map(is_accepted, [str(other_tenant.agents.get().pk), str(deleted.pk), "x", 1, True, [], {}]))


def test_errors_in_nested_input_are_named_by_path():
    class Image(StrictSerializer):
        url = serializers.CharField()

    class Body(StrictSerializer):
        images = Image(many=True)

    body = Body(data={"images": [{"url": "a"}, {"url": 1, "size": 2}]})
    assert not body.is_valid()
    expected = {"images[1].url": ["Must be a string."], "images[1].size": ["Unknown field."]}
    assert build_validation_error(body.errors).fields == expected


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["allow", "skip", "\0"]), inner),
    max_leaves=4,
)
FIELDS_BY_PATH = {
    "products": ["name", "price", "currency", "attributes", "archived"],
    "strategies": ["status", "review_by", "content"],
    "agents": ["role", "tool_policy", "approval", "config", "is_default"],
    "secrets": ["name", "value"],
}


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    target=st.sampled_from([(path, field) for path in FIELDS_BY_PATH for field in FIELDS_BY_PATH[path]]),
    value=JSON_VALUES,
    name=st.uuids(),
)
def test_any_value_is_either_stored_or_refused(api, target, value, name):
    path, field = target
    assert post_raw(api, json.dumps({"name": str(name), field: value}), url=f"/api/v1/{path}").status_code in (201, 400)


def test_the_schema_is_valid_and_made_without_warnings(client, tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", file=tmp_path / "schema.yaml")
    schema = client.get("/api/schema", HTTP_ACCEPT="application/json").json()
    list_operation = schema["paths"][URL]["get"]
    assert {parameter["name"] for parameter in list_operation["parameters"]} == {"limit", "cursor", "query", "archived"}
    for status in ("4XX", "503"):
        assert list_operation["responses"][status]["content"]["application/json"]["schema"]["$ref"].endswith("/Error")
    assert "value" not in schema["components"]["schemas"]["Secret"]["properties"]

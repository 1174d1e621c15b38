"""Changing a server's `tool_prefix` must not take its tools out of a deny or require list."""

import pytest

from tests.service.tools.helpers import build_http_transport, get_tool_decision, register_server, update_fields


@pytest.mark.parametrize(
    ("layer", "field", "list_name"),
    [("agent", "approval", "require"), *((layer, "tool_policy", "deny") for layer in ("agent", "key", "tenant"))],
)
def test_a_new_prefix_is_refused_until_the_rules_cover_it(api, tenant, agent, notes, layer, field, list_name):
    path, owner = (
        register_server(api, build_http_transport(notes)),
        {"agent": agent, "key": api.key, "tenant": tenant}[layer],
    )
    update_fields(owner, **{field: {list_name: ["notes_a*"]}})

    response = api.patch(path, {"tool_prefix": "memo_"})

    assert (response.status_code, response.json()["error"]["code"]) == (409, "rule_depends_on_prefix")
    assert f"{field}.{list_name} of the {owner._meta.verbose_name}" in response.json()["error"]["message"]
    assert api.get(path).json()["tool_prefix"] == "notes_"

    update_fields(owner, **{field: {list_name: ["notes_a*", "memo_a*"]}})
    assert api.patch(path, {"tool_prefix": "memo_"}).status_code == 200
    assert get_tool_decision(api, agent, "memo_add")["decided_by"] in ("policy", "approval")

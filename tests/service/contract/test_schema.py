"""schemathesis against a real web process. For a longer run, set KERNOVA_TEST_EXAMPLES, and KERNOVA_TEST_SEED.

Generated input can make the server contact or start nothing: no worker runs, so no task starts and no callback is
sent, and the operations that reach an MCP server or register a command are left out.
"""

import os
import subprocess
import sys

import pytest

EXAMPLE_COUNT = int(os.environ.get("KERNOVA_TEST_EXAMPLES", 0))
# In an environment of its own, because it needs an older jsonschema-rs than Kernova does.
SCHEMATHESIS = [sys.executable, "-m", "uv", "tool", "run", "--python", sys.executable, "schemathesis@4.32.5"]
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
DISABLED_OPERATIONS = """
[phases.coverage]
unexpected-methods = []

[[operations]]
include-path-regex = "/(connect|call)$"
enabled = false

[[operations]]
include-name-regex = "^(POST|PATCH) /api/v1/internal/.*/mcp-servers(/.id.)?$"
enabled = false

# It would invalidate the key that the run uses.
[[operations]]
include-path = "/api/v1/key/rotate"
enabled = false
"""


def build_configuration(ids):
    """Return a schemathesis.toml that pins `ids`, to avoid 404s, and `wait=0`, because no task finishes."""
    defaults = f'"path.tenant_id" = "{ids["tenants"]}", "path.agent_id" = "{ids["agents"]}", "query.wait" = 0'
    defaults += f', "path.delivery_id" = "{ids["deliveries"]}"'
    ids_by_pattern = {"/events$": ids["finished_task"]} | {
        f"^(GET|POST|PATCH) .*/{name}/.id.": path_id for name, path_id in ids.items()
    }
    tables = [
        f'[[operations]]\ninclude-name-regex = "{pattern}"\nparameters = {{ {defaults}, "path.id" = "{path_id}" }}\n'
        for pattern, path_id in ids_by_pattern.items()
    ]
    return "\n".join([f"parameters = {{ {defaults} }}", DISABLED_OPERATIONS, *tables])


@pytest.mark.parametrize("api_kind", ["tenant", "internal"])
def test_generated_requests_get_no_500_and_responses_conform_to_the_schema(
    populate_tenant, notes, kernova, api, internal_api, tmp_path, api_kind
):
    (tmp_path / "schemathesis.toml").write_text(build_configuration(populate_tenant(api, "acme")))
    notes.reset()
    web = kernova("web", "--port", "0").wait_until_ready()
    token, filter_mode = (api.token, "exclude") if api_kind == "tenant" else (internal_api.token, "include")
    options = {
        "header": f"Authorization: Bearer {token}",
        f"{filter_mode}-path-regex": "/internal/",
        "checks": CHECKS,
        "phases": "coverage,fuzzing" if EXAMPLE_COUNT else "fuzzing",
        "max-examples": EXAMPLE_COUNT or 4,
        "seed": os.environ.get("KERNOVA_TEST_SEED", 1),
        "suppress-health-check": "all",
        "generation-database": "none",
        "request-timeout": 60,
        "max-redirects": 0,
    }
    command = [*SCHEMATHESIS, "run", f"{web.url}/api/schema", "--no-shrink"]
    command += [f"--{name}={value}" for name, value in options.items()]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    print(result.stdout)
    assert result.returncode == 0, result.stderr + web.output
    assert "Traceback" not in web.output
    assert notes.requests == []

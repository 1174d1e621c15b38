import re
import sys
import tomllib
from datetime import date
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from runtime.tools.availability import AvailabilitySignals, diagnose_availability
from runtime.tools.base import Effect, ToolContext, ToolError
from runtime.tools.plugins import load_installed_plugins, tool

PLUGIN_DOCS = (Path(__file__).parents[3] / "docs" / "tools.md").read_text().partition("## Plugins")[2]


def get_docs_example(language):
    return re.search(f"```{language}\n(.*?)```", PLUGIN_DOCS, re.DOTALL)[1]


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that writes a package and its metadata as an installer would."""
    modules = []

    def install(module, source, entry_points):
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        (metadata := tmp_path / f"{module}-1.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[kernova.plugins]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def shipping_plugin(install_plugin):
    entry_points = tomllib.loads(get_docs_example("toml"))["project"]["entry-points"]["kernova.plugins"]
    install_plugin("shipping_tools", get_docs_example("python"), entry_points)


def test_the_documented_plugin_installs_and_runs(shipping_plugin):
    [quote] = load_installed_plugins()["shipping"].tools
    assert (quote.names, quote.effect) == (("shipping.quote", "quote"), Effect.READ)
    assert quote.schema.find_argument_error({"kilograms": 0}).startswith("kilograms: ")
    assert quote.run({"kilograms": 2, "speed": "express"}, ToolContext()) == {"usd": 16.0}
    with pytest.raises(ToolError, match="30 kg"):
        quote.run({"kilograms": 31}, ToolContext())
    assert [diagnostic.reason for diagnostic in diagnose_availability(quote.availability, AvailabilitySignals())] == [
        "plugin-disabled"
    ]
    assert diagnose_availability(quote.availability, AvailabilitySignals(enabled_plugins={"shipping"})) == ()


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import absent_module", "ModuleNotFoundError"),
        ("raise SystemExit(1)", "SystemExit"),
        ("", "should name a tool"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_load(install_plugin, shipping_plugin, source, error):
    install_plugin("broken_tools", source, {"broken": "broken_tools"})
    plugins = load_installed_plugins()
    assert error in plugins["broken"].error
    assert (len(plugins["broken"].tools), len(plugins["shipping"].tools)) == (0, 1)


def test_two_packages_cannot_share_an_id(install_plugin, shipping_plugin):
    install_plugin("duplicate_tools", get_docs_example("python"), {"shipping": "duplicate_tools:quote"})
    plugin = load_installed_plugins()["shipping"]
    assert (plugin.tools, plugin.error) == ((), "Two packages use this id.")


class Stop(BaseModel):
    day: date


@tool(availability={"kind": "auth", "providerId": "maps"}, timeout_seconds=5)
def plan(stop: Stop, caller: ToolContext, schema: Annotated[int, Field(description="Version")] = 1):
    """Plan a trip."""
    return {"stop": stop, "weekday": stop.day.weekday(), "tenant": caller.tenant_id, "schema": schema}


def test_a_function_gets_typed_arguments_and_its_context():
    result = plan.run({"stop": {"day": "2027-01-05"}}, ToolContext(tenant_id="acme"))
    assert result == {"stop": {"day": "2027-01-05"}, "weekday": 1, "tenant": "acme", "schema": 1}
    with pytest.raises(ToolError, match=r"stop\.day: "):
        plan.run({"stop": {"day": "soon"}}, ToolContext())


def test_the_model_sees_the_docstring_and_parameters_but_not_the_context():
    properties = plan.schema.portable["properties"]
    assert list(properties) == ["schema", "stop"]
    assert properties["schema"] == {"default": 1, "description": "Version", "type": "integer"}
    assert (plan.description, plan.effect, plan.timeout_seconds) == ("Plan a trip.", Effect.DESTRUCTIVE, 5)
    assert [diagnostic.reason for diagnostic in diagnose_availability(plan.availability, AvailabilitySignals())] == [
        "auth-missing"
    ]


def test_a_function_that_cannot_be_described_is_refused():
    def undocumented(a: int): ...

    def untyped(a):
        """Text."""

    def variadic(*a: int):
        """Text."""

    async def streaming(a: int):
        """Text."""
        yield a

    for function in (undocumented, untyped, variadic, streaming):
        with pytest.raises(TypeError, match=function.__name__):
            tool(function)

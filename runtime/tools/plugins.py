"""Tools written as typed functions, and the installed packages that provide them."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model
from pydantic_core import to_jsonable_python

from runtime.text.input_errors import InvalidInput, validate_input
from runtime.text.strings import truncate_text
from runtime.tools.availability import ALWAYS, AllOf, Availability, PluginCondition, parse_availability
from runtime.tools.base import Effect, OutcomeUnknown, Tool, ToolContext, ToolError
from runtime.tools.event_loops import get_event_loop

ENTRY_POINT_GROUP = "kernova.plugins"

logger = logging.getLogger(__name__)

Function = Callable[..., Any]


@overload
def tool(function: Function, /) -> Tool: ...
@overload
def tool(
    *,
    name: str = ...,
    effect: Effect | str = ...,
    availability: Availability | Mapping[str, Any] = ...,
    timeout_seconds: float = ...,
) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None,
    /,
    *,
    name: str = "",
    effect: Effect | str = Effect.DESTRUCTIVE,
    availability: Availability | Mapping[str, Any] = ALWAYS,
    timeout_seconds: float = 60,
) -> Tool | Callable[[Function], Tool]:
    """Convert a function to a `Tool`: its docstring is the description, and its annotations are the schema."""

    def decorate(function: Function) -> Tool:
        if not (description := inspect.getdoc(function)):
            raise TypeError(f"{function.__name__} needs a docstring, which tells the model what it does")
        typed = _TypedFunction(function)
        return Tool(
            name=name or function.__name__,
            description=description,
            parameters=typed.arguments_model.model_json_schema(),
            run=typed.run,
            effect=Effect(effect),
            availability=parse_availability(availability) if isinstance(availability, Mapping) else availability,
            timeout_seconds=timeout_seconds,
            result_schema=_build_result_schema(function),
        )

    return decorate(function) if function else decorate


def _build_result_schema(function: Function) -> dict[str, Any]:
    """Return the JSON Schema of the return annotation, or `{}` if it has none that JSON can express."""
    try:
        annotation = get_type_hints(function, include_extras=True).get("return", Any)
        return TypeAdapter(annotation).json_schema(mode="serialization")
    except Exception:
        # The schema is only shown, so no error in building it may prevent the plugin from loading.
        return {}


class _TypedFunction:
    def __init__(self, function: Function) -> None:
        if inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__} should return its result, not yield it")
        self._function = function
        self._context_names = []
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{function.__name__}: '{name}' should be a named parameter with a type annotation")
            if hints[name] in (ToolContext, ToolContext | None):
                self._context_names.append(name)
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            # The prefix keeps a parameter such as `schema` or `copy` from shadowing a `BaseModel` attribute.
            fields[f"arg_{name}"] = (Annotated[hints[name], Field(alias=name)], default)
        self.arguments_model: type[BaseModel] = create_model(
            "Arguments", __config__=ConfigDict(extra="forbid"), **fields
        )

    def run(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        try:
            values = {
                name.removeprefix("arg_"): value for name, value in validate_input(self.arguments_model, arguments)
            }
        except InvalidInput as error:
            raise ToolError(str(error)) from None
        result = self._function(**values, **dict.fromkeys(self._context_names, context))
        if inspect.isawaitable(result):
            result = _run_awaitable(result, self._function.__module__.partition(".")[0], context.timeout_seconds)
        if isinstance(result, bytes | bytearray):
            raise ToolError(f"The tool returned {len(result):,} bytes of binary data, which cannot be shown.")
        return to_jsonable_python(result, inf_nan_mode="null")


def _run_awaitable(awaitable: Awaitable[Any], package: str, timeout_seconds: float) -> Any:
    """Run `awaitable` on the event loop of `package`.

    Each package has its own loop, so its tools can share async clients and cannot block another package's.
    """

    async def capture_exit() -> Any:
        try:
            return await awaitable
        except SystemExit as error:
            # Raised inside a task, it would stop the event loop.
            return error

    future = asyncio.run_coroutine_threadsafe(capture_exit(), get_event_loop(f"plugin-{package}"))
    if wait([future], timeout_seconds).not_done and future.cancel():
        raise OutcomeUnknown(f"The tool did not answer within {timeout_seconds:g} seconds.")
    if isinstance(result := future.result(), SystemExit):
        raise result
    return result


@dataclass(frozen=True)
class InstalledPlugin:
    """A plugin and its tools. If it failed to load, `error` gives the operator the cause."""

    id: str
    tools: tuple[Tool, ...] = ()
    error: str = ""


def load_installed_plugins() -> dict[str, InstalledPlugin]:
    """Load every installed plugin, by id. This reads package metadata, so call it once per process."""
    plugins: dict[str, InstalledPlugin] = {}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        is_duplicate = entry.name in plugins
        plugins[entry.name] = (
            InstalledPlugin(entry.name, error="Two packages use this id.") if is_duplicate else _load_plugin(entry)
        )
    return plugins


def _load_plugin(entry: EntryPoint) -> InstalledPlugin:
    try:
        return InstalledPlugin(
            entry.name,
            tuple(_namespace_tool(entry.name, plugin_tool) for plugin_tool in _collect_tools(entry.load())),
        )
    except (Exception, SystemExit) as error:
        logger.exception("The plugin %s did not load", entry.name)
        return InstalledPlugin(entry.name, error=truncate_text(f"{type(error).__name__}: {error}", 500))


def _collect_tools(target: object) -> list[Tool]:
    members = vars(target).values() if inspect.ismodule(target) else target if isinstance(target, list) else [target]
    tools = list(dict.fromkeys(member for member in members if isinstance(member, Tool)))
    if not tools:
        raise TypeError("the entry point should name a tool, a list of tools or a module that has some")
    if len({plugin_tool.name for plugin_tool in tools}) < len(tools):
        raise ValueError("two of its tools have the same name")
    return tools


def _namespace_tool(plugin_id: str, original: Tool) -> Tool:
    registered = replace(
        original,
        name=f"{plugin_id}.{original.name}",
        unprefixed_name=original.name,
        availability=AllOf((PluginCondition(plugin_id), original.availability)),
    )
    _ = registered.schema  # An unusable schema is reported now, not in the middle of a task.
    return registered

"""Conditions under which a tool is visible, and the reasons when it is not."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

from pydantic import ConfigDict, Field, StrictStr

from runtime.text.input_errors import InvalidInput, validate_input
from runtime.text.strings import dump_compact_json, truncate_text

MAX_DEPTH = 16
MAX_GROUP_MEMBER_COUNT = 100

_Name = Annotated[StrictStr, Field(min_length=1, max_length=200)]


@dataclass(frozen=True)
class AvailabilitySignals:
    """The values that availability conditions are evaluated against, for one tenant, agent and task."""

    auth_providers: Collection[str] = frozenset()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    enabled_plugins: Collection[str] = frozenset()
    context: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AvailabilityDiagnostic:
    """An unmet condition. `message` is safe to show to a tenant; `condition` is for the operator."""

    reason: str
    message: str
    condition: Availability | None = None


class _Condition:
    __pydantic_config__ = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class AlwaysCondition(_Condition):
    pass


@dataclass(frozen=True)
class AuthCondition(_Condition):
    provider_id: Annotated[_Name, Field(alias="providerId")]


@dataclass(frozen=True)
class EnvCondition(_Condition):
    name: _Name


@dataclass(frozen=True)
class ConfigCondition(_Condition):
    path: _Name


@dataclass(frozen=True)
class PluginCondition(_Condition):
    plugin_id: Annotated[_Name, Field(alias="pluginId")]


@dataclass(frozen=True)
class ContextCondition(_Condition):
    key: _Name
    equals: Any


@dataclass(frozen=True)
class Unavailable:
    """A condition that is never met, for a tool whose source knows why it is unusable. It has no JSON form."""

    reason: str
    message: str


@dataclass(frozen=True)
class AllOf:
    members: tuple[Availability, ...]


@dataclass(frozen=True)
class AnyOf:
    members: tuple[Availability, ...]


Availability = (
    AlwaysCondition
    | AuthCondition
    | EnvCondition
    | ConfigCondition
    | PluginCondition
    | ContextCondition
    | Unavailable
    | AllOf
    | AnyOf
)
ALWAYS: Availability = AlwaysCondition()

_CONDITION_CLASSES: dict[str, type[Availability]] = {
    "always": AlwaysCondition,
    "auth": AuthCondition,
    "env": EnvCondition,
    "config": ConfigCondition,
    "plugin": PluginCondition,
    "context": ContextCondition,
}
_GROUP_CLASSES: dict[str, type[AllOf | AnyOf]] = {"allOf": AllOf, "anyOf": AnyOf}


def parse_availability(data: object) -> Availability:
    """Parse a condition from JSON. None means `ALWAYS`."""
    return ALWAYS if data is None else _parse_expression(data, "", 1)


def _parse_expression(data: object, path: str, depth: int) -> Availability:
    if depth > MAX_DEPTH:
        raise InvalidInput(path, f"nests more than {MAX_DEPTH} levels deep")
    if not isinstance(data, Mapping):
        raise InvalidInput(path, "should be an object with kind, allOf or anyOf")
    group = next((key for key in _GROUP_CLASSES if key in data), None)
    try:
        return _parse_group(data, group, depth) if group else _parse_condition(data)
    except InvalidInput as error:
        raise error.prepend_path(path) from None


def _parse_group(data: Mapping[str, Any], group: str, depth: int) -> Availability:
    if len(data) > 1:
        raise InvalidInput(group, "should be the only key of its object")
    members = data[group]
    if not isinstance(members, list | tuple) or not 1 <= len(members) <= MAX_GROUP_MEMBER_COUNT:
        raise InvalidInput(group, f"should be a list of 1 to {MAX_GROUP_MEMBER_COUNT} conditions")
    return _GROUP_CLASSES[group](
        tuple(_parse_expression(item, f"{group}[{index}]", depth + 1) for index, item in enumerate(members))
    )


def _parse_condition(data: Mapping[str, Any]) -> Availability:
    fields = dict(data)
    kind = fields.pop("kind", None)
    if not isinstance(kind, str) or kind not in _CONDITION_CLASSES:
        raise InvalidInput("kind", f"should be one of {', '.join(_CONDITION_CLASSES)}")
    return validate_input(_CONDITION_CLASSES[kind], fields)


def diagnose_availability(
    availability: Availability, signals: AvailabilitySignals
) -> tuple[AvailabilityDiagnostic, ...]:
    """Return a diagnostic for each unmet condition that hides the tool; an empty tuple if it is visible."""
    match availability:
        case AllOf(members) | AnyOf(members):
            results = [diagnose_availability(member, signals) for member in members]
            if isinstance(availability, AnyOf) and not all(results):
                return ()
            return tuple(diagnostic for result in results for diagnostic in result)
        case AuthCondition(provider) if provider not in signals.auth_providers:
            reason, message = "auth-missing", f"No credential is stored for '{provider}'."
        case EnvCondition(name) if not signals.env.get(name):
            # The message omits the variable's name, because tenants read it and the environment is the operator's.
            reason, message = "env-missing", "The tool needs a setting that only the operator can provide."
        case ConfigCondition(path) if _get_nested_value(signals.config, path) in (None, "", [], (), {}):
            reason, message = "config-missing", f"The config has no value at '{path}'."
        case PluginCondition(plugin) if plugin not in signals.enabled_plugins:
            reason, message = "plugin-disabled", f"The plugin '{plugin}' is not enabled."
        case ContextCondition(key, expected) if key not in signals.context or not _is_json_equal(
            signals.context[key], expected
        ):
            reason, message = (
                "context-mismatch",
                f"The context's '{key}' is not {truncate_text(dump_compact_json(expected), 100)}.",
            )
        case Unavailable(reason, message):
            pass
        case _:
            return ()
    return (AvailabilityDiagnostic(reason, message, availability),)


def _get_nested_value(value: Any, dotted_path: str) -> Any:
    for key in dotted_path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _is_json_equal(value: object, expected: object) -> bool:
    # In Python, unlike JSON, True equals 1.
    return value == expected and isinstance(value, bool) == isinstance(expected, bool)


class _HasAvailability(Protocol):
    @property
    def availability(self) -> Availability: ...


@dataclass(frozen=True)
class HiddenTool[T: _HasAvailability]:
    tool: T
    diagnostics: tuple[AvailabilityDiagnostic, ...]


@dataclass(frozen=True)
class ToolVisibility[T: _HasAvailability]:
    visible: tuple[T, ...]
    hidden: tuple[HiddenTool[T], ...]


def partition_by_availability[T: _HasAvailability](
    tools: Iterable[T], signals: AvailabilitySignals
) -> ToolVisibility[T]:
    checked = [(tool, diagnose_availability(tool.availability, signals)) for tool in tools]
    return ToolVisibility(
        visible=tuple(tool for tool, diagnostics in checked if not diagnostics),
        hidden=tuple(HiddenTool(tool, diagnostics) for tool, diagnostics in checked if diagnostics),
    )

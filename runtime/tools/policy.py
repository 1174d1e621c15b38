"""Tool policies and approval rules, which match tool names against glob patterns."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Discriminator, Field, StrictStr, Tag

from runtime.text.input_errors import validate_input
from runtime.tools.conditions import evaluate_conditions

MAX_PATTERNS = 500
MAX_PATTERN_LENGTH = 200
MAX_CONDITION_LENGTH = 2_000

Pattern = Annotated[StrictStr, Field(min_length=1, max_length=MAX_PATTERN_LENGTH)]
Patterns = Annotated[tuple[Pattern, ...], Field(max_length=MAX_PATTERNS)]


class _Globs:
    """A list of case-sensitive globs, compiled into one expression."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._expression = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")

    def matches(self, names: Sequence[str]) -> bool:
        return any(map(self._expression.match, names))

    def find_first_match(self, names: Sequence[str]) -> str | None:
        for name in filter(self._expression.match, names):
            return next(pattern for pattern in self._patterns if fnmatch.fnmatchcase(name, pattern))
        return None


@dataclass(frozen=True)
class ToolPolicy:
    """An omitted `allow` sets no limit; an empty one allows nothing."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    allow: Patterns | None = None
    deny: Patterns = ()

    @classmethod
    def parse(cls, data: object) -> Self:
        return cls() if data is None else validate_input(cls, data)

    def get_pattern_lists(self) -> dict[str, Sequence[str]]:
        return {"allow": self.allow or (), "deny": self.deny}

    @cached_property
    def allow_globs(self) -> _Globs:
        return _Globs(self.allow or ())

    @cached_property
    def deny_globs(self) -> _Globs:
        return _Globs(self.deny)


@dataclass(frozen=True)
class PolicyLayer:
    name: str
    policy: ToolPolicy


@dataclass(frozen=True)
class PolicyDenial:
    """`pattern` is the deny pattern that matched, or None when the layer's allow list lacks the tool."""

    layer: str
    pattern: str | None = None

    @property
    def message(self) -> str:
        if self.pattern is None:
            return f"The {self.layer} policy's allow list does not include this tool."
        return f"The {self.layer} policy denies '{self.pattern}'."


def find_policy_denial(
    names: Sequence[str], layers: Iterable[PolicyLayer], wire_names: Sequence[str] = ()
) -> PolicyDenial | None:
    """Return the first rule that denies the tool with these `names`, or None. No layer can override a denial.

    Only `deny` matches `wire_names`: in `allow`, a pattern such as `memory_*` would also admit `memory.delete`.
    """
    for layer in layers:
        policy = layer.policy
        if pattern := policy.deny_globs.find_first_match((*names, *wire_names)):
            return PolicyDenial(layer.name, pattern)
        if policy.allow is not None and not policy.allow_globs.matches(names):
            return PolicyDenial(layer.name)
    return None


def is_allowed(name: str, layers: Iterable[PolicyLayer]) -> bool:
    return find_policy_denial((name,), layers) is None


def filter_allowed_names(names: Iterable[str], layers: Sequence[PolicyLayer]) -> list[str]:
    """Return the `names` that every layer allows, in their original order."""
    return [name for name in names if is_allowed(name, layers)]


@dataclass(frozen=True)
class ConditionalRule:
    """Matches the calls of the glob `tool` for which the CEL expression `when` is true."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    tool: Pattern
    when: Annotated[StrictStr, Field(min_length=1, max_length=MAX_CONDITION_LENGTH)]


_Rules = Annotated[
    tuple[
        Annotated[
            Annotated[Pattern, Tag("glob")] | Annotated[ConditionalRule, Tag("conditional")],
            Discriminator(lambda rule: "conditional" if isinstance(rule, dict | ConditionalRule) else "glob"),
        ],
        ...,
    ],
    Field(max_length=MAX_PATTERNS),
]


class _RuleList:
    def __init__(self, rules: Sequence[str | ConditionalRule]) -> None:
        self.globs = _Globs([rule for rule in rules if isinstance(rule, str)])
        self._conditional_rules = [rule for rule in rules if isinstance(rule, ConditionalRule)]

    def evaluate_rules(
        self, names: Sequence[str], arguments: Mapping[str, Any] | None
    ) -> list[tuple[ConditionalRule, bool | None]]:
        """Return each conditional rule for the tool with these `names`, and its value or None if that is unknown."""
        rules = [
            rule for rule in self._conditional_rules if any(fnmatch.fnmatchcase(name, rule.tool) for name in names)
        ]
        if arguments is None:
            return [(rule, None) for rule in rules]
        return list(zip(rules, evaluate_conditions([rule.when for rule in rules], arguments), strict=True))


@dataclass(frozen=True)
class ApprovalRules:
    """Tools that are destructive, change instructions or affect other users need approval unless `skip` matches them.

    `require` wins.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    require: _Rules = ()
    skip: _Rules = ()

    @classmethod
    def parse(cls, data: object) -> Self:
        return cls() if data is None else validate_input(cls, data)

    def get_pattern_lists(self) -> dict[str, Sequence[str]]:
        return {
            list_name: [rule if isinstance(rule, str) else rule.tool for rule in rules]
            for list_name, rules in (("require", self.require), ("skip", self.skip))
        }

    def get_conditions(self) -> dict[str, str]:
        """Return each `when` by its path, such as `require[2].when`."""
        return {
            f"{list_name}[{index}].when": rule.when
            for list_name, rules in (("require", self.require), ("skip", self.skip))
            for index, rule in enumerate(rules)
            if isinstance(rule, ConditionalRule)
        }

    def find_approval_reason(
        self,
        names: Sequence[str],
        destructive: bool,
        wire_names: Sequence[str] = (),
        changes_instructions: bool = False,
        arguments: Mapping[str, Any] | None = None,
        affects_other_users: bool = False,
    ) -> str | None:
        """Return why a call to the tool with these `names` needs approval, or None.

        Only `require` matches `wire_names`. A condition that fails, or that has no `arguments`, leads to approval.
        """
        if reason := self._find_requirement((*names, *wire_names), arguments):
            return reason
        if not (destructive or changes_instructions or affects_other_users) or self._skip.globs.matches(names):
            return None
        skip_values = self._skip.evaluate_rules(names, arguments)
        if any(value for _, value in skip_values):
            return None
        if destructive:
            cause = "is destructive"
        elif changes_instructions:
            cause = "changes the instructions of every agent"
        else:
            cause = "changes data that all users share"
        conditions = " or ".join(f"`{rule.when}`" for rule, _ in skip_values)
        exemption = f"applies only when {conditions}" if conditions else "does not list it"
        return f"The tool {cause}, and approval.skip {exemption}."

    def _find_requirement(self, names: Sequence[str], arguments: Mapping[str, Any] | None) -> str | None:
        if pattern := self._require.globs.find_first_match(names):
            return f"approval.require lists '{pattern}'."
        for rule, value in self._require.evaluate_rules(names, arguments):
            if value is not False:
                note = "" if value or arguments is None else ", which could not be evaluated for these arguments"
                return f"approval.require lists '{rule.tool}' when `{rule.when}`{note}."
        return None

    @cached_property
    def _require(self) -> _RuleList:
        return _RuleList(self.require)

    @cached_property
    def _skip(self) -> _RuleList:
        return _RuleList(self.skip)

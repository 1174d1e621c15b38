"""Lists tools as text in few tokens, and reads back which tools a listing holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from runtime.text.strings import dump_compact_json
from runtime.text.tool_signature import format_name, format_signature
from runtime.tools.base import Effect, Tool
from runtime.tools.families import get_family_key

FORCE_REFRESH = "force_refresh"
# Ends a line whose description was shortened.
OMISSION_MARK = "…"

_MAX_SHORT_DESCRIPTION_CHARACTERS = 160
_MIN_ALIASED_CHARACTERS = 40
_SENTENCE_END = re.compile(r"(?<=[.!?]) (?=[A-Z])")
# Starts the line of the other tools in a signature's family.
_SIBLINGS_HEADING = "Same signature and meaning, for the words in each name: "
_SIGNATURE = re.compile(
    r'^(?P<line>(?P<name>"(?:[^"\\\n]|\\.)*"|[\w.-]+)\((?P<is_type_only>\.\.\.\))?.*)'
    rf"(?:\n{_SIBLINGS_HEADING}(?P<siblings>.*))?\n?",
    re.MULTILINE,
)
_ALIAS_LINE = re.compile(r"^type T(\d{1,6}) = (.*)", re.MULTILINE)


@dataclass(frozen=True)
class ParsedListing:
    """The contents of listings. Tools are keyed by their names as `format_name` writes them."""

    # Each tool's latest signature line. One that is listed only by name has its family's, and `OMISSION_MARK`.
    lines: dict[str, str]
    typed_names: set[str]
    # The number in each alias, by the type that it names.
    alias_numbers: dict[str, int]

    @classmethod
    def parse(cls, texts: Iterable[str]) -> Self:
        text = "\n".join(texts)
        lines: dict[str, str] = {}
        typed_names = set()
        for match in _SIGNATURE.finditer(text):
            sibling_names = _split_sibling_names(match)
            if not match["is_type_only"]:
                lines |= dict.fromkeys(sibling_names, match["line"] + OMISSION_MARK) | {match["name"]: match["line"]}
            if ") -> " in match["line"]:
                typed_names.update([match["name"], *sibling_names])
        return cls(lines, typed_names, {type_text: int(number) for number, type_text in _ALIAS_LINE.findall(text)})

    def has_signature(self, tool: Tool) -> bool:
        """Whether `tool` is listed with all its present parameters. They can change during a conversation."""
        if (line := self.lines.get(format_name(tool.name))) is None:
            return False
        schema = tool.schema.portable
        required = schema.get("required", ())
        return all(f"{format_name(name)}{'' if name in required else '?'}: " in line for name in schema["properties"])

    def has_whole_signature(self, tool: Tool) -> bool:
        return self.has_signature(tool) and not self.lines[format_name(tool.name)].endswith(OMISSION_MARK)

    def has_result_type(self, tool: Tool) -> bool:
        return format_name(tool.name) in self.typed_names

    @property
    def last_alias_number(self) -> int:
        return max(self.alias_numbers.values(), default=0)


@dataclass(frozen=True)
class ListingEntry:
    tool: Tool
    result_type: str = ""
    # For a tool whose parameters and description the model already has.
    is_type_only: bool = False
    is_whole: bool = False


def get_offered_parameters(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema.portable
    if tool.reusable:
        return parameters | {"properties": parameters["properties"] | {FORCE_REFRESH: {"type": "boolean"}}}
    return parameters


def format_listing(
    entries: Sequence[ListingEntry], alias_numbers: Mapping[str, int] | None = None, last_alias_number: int = 0
) -> str:
    """Return one line for each entry, after a line `type T1 = ...` for each long type that several share.

    Of the tools of one family with one result type, the first has a signature and the others are listed by name.
    The aliases in `alias_numbers` are used without being defined again. New ones follow `last_alias_number`.
    """
    aliases = {type_text: f"T{number}" for type_text, number in (alias_numbers or {}).items()}
    groups = _group_entries(entries)
    type_counts = Counter(type_text for entry, *_ in groups for type_text in _list_types(entry))
    new_types = [
        type_text
        for type_text, count in type_counts.items()
        if count > 1 and len(type_text) >= _MIN_ALIASED_CHARACTERS and type_text not in aliases
    ]
    aliases |= {type_text: f"T{number}" for number, type_text in enumerate(new_types, last_alias_number + 1)}
    described_parameters: set[tuple[str, str]] = set()
    return "\n".join(
        [f"type {aliases[type_text]} = {type_text}" for type_text in new_types]
        + [
            _format_entry(entry, aliases, described_parameters)
            + _format_siblings([sibling.tool.name for sibling in siblings])
            for entry, *siblings in groups
        ]
    )


def _group_entries(entries: Sequence[ListingEntry]) -> list[list[ListingEntry]]:
    groups: defaultdict[object, list[ListingEntry]] = defaultdict(list)
    for index, entry in enumerate(entries):
        needs_own_line = entry.is_type_only or entry.is_whole or format_name(entry.tool.name) != entry.tool.name
        groups[index if needs_own_line else (get_family_key(entry.tool), entry.result_type)].append(entry)
    return list(groups.values())


def _format_siblings(names: Sequence[str]) -> str:
    return f"\n{_SIBLINGS_HEADING}{' '.join(names)}" if names else ""


def _split_sibling_names(match: re.Match[str]) -> list[str]:
    return (match["siblings"] or "").split()


def filter_listing(listing: str, tools: Sequence[Tool], keeps_signatures: bool) -> str:
    """Return `listing` without the lines of tools other than `tools`, and unless `keeps_signatures` only with types.

    Tools that are listed by name go with the signature that they refer to.
    """
    names = {format_name(tool.name) for tool in tools}

    def filter_signature(match: re.Match[str]) -> str:
        if match["name"] not in names or not (keeps_signatures or match["is_type_only"]):
            return ""
        return f"{match['line']}{_format_siblings([name for name in _split_sibling_names(match) if name in names])}\n"

    return _SIGNATURE.sub(filter_signature, listing).removesuffix("\n")


def _list_types(entry: ListingEntry) -> list[str]:
    properties = {} if entry.is_type_only else entry.tool.schema.portable["properties"]
    return [*map(_format_enum, properties.values()), entry.result_type]


def _format_enum(schema: Mapping[str, Any]) -> str:
    return "|".join(map(dump_compact_json, schema.get("enum", ())))


def _format_entry(entry: ListingEntry, aliases: Mapping[str, str], described_parameters: set[tuple[str, str]]) -> str:
    """Format `entry`, omitting the parameter descriptions in `described_parameters` and adding the others to it."""
    tool, result_type = entry.tool, aliases.get(entry.result_type, entry.result_type)
    if entry.is_type_only:
        return f"{format_name(tool.name)}(...) -> {result_type}"
    parameters, properties = get_offered_parameters(tool), {}
    for name, original in parameters["properties"].items():
        properties[name] = schema = dict(original)
        if alias := aliases.get(_format_enum(schema)):
            del schema["enum"]
            schema["type"] = alias
        if (parameter := (name, schema.get("description", ""))) in described_parameters and not entry.is_whole:
            schema.pop("description", None)
        described_parameters.add(parameter)
    # A write's description may hold a condition for calling it, so it is never shortened.
    is_whole = entry.is_whole or tool.effect is not Effect.READ
    description = tool.description if is_whole else _shorten_description(tool.description)
    return format_signature(tool.name, description, parameters | {"properties": properties}, result_type)


def _shorten_description(description: str) -> str:
    """Return the first sentence, and as many of the next as fit in `_MAX_SHORT_DESCRIPTION_CHARACTERS`."""
    text, *sentences = _SENTENCE_END.split(" ".join(description.split()))
    for sentence in sentences:
        if len(text) + len(sentence) >= _MAX_SHORT_DESCRIPTION_CHARACTERS:
            return text.removesuffix(".") + OMISSION_MARK
        text += f" {sentence}"
    return text

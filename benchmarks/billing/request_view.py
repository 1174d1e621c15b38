"""What one request shows the scripted model: tools, results and result shapes."""

import re
from collections.abc import Iterable
from typing import Any

from benchmarks.billing.dialects import select_dialect
from benchmarks.peers.job import parse_result
from runtime.simulator import Call, Conversation


class RequestView:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.dialect = select_dialect(conversation)

    def build_search_calls(self, tools: Iterable[str]) -> list[Call]:
        """Return the calls that search for those of `tools` that the request does not show."""
        hidden_tools = [tool for tool in tools if not (self._is_native(tool) or self.dialect.is_listed(tool))]
        return self.dialect.build_search_calls(hidden_tools) if hidden_tools else []

    def build_call(self, tool: str, arguments: dict[str, Any]) -> Call:
        if self._is_native(tool):
            return Call(self.dialect.get_wire_name(tool), arguments)
        return self.dialect.build_indirect_call(tool, arguments)

    def list_results(self, call: Call) -> list[str]:
        return [result for earlier_call, result in self.dialect.exchanges if earlier_call == call]

    def has_seen_shape(self, tool: str, fields: Iterable[str]) -> bool:
        """Return whether a result of `tool`, or its declared result type, names all of `fields`."""
        names = self.dialect.get_wire_name(tool), self.dialect.get_function_name(tool)
        results = [
            result
            for call, result in self.dialect.exchanges
            if call.name not in self.dialect.auxiliary_tools and any(name in repr(call) for name in names)
        ]
        result_type = self.dialect.get_result_type(tool)
        return all(re.search(rf"\b{name}\??:", result_type) for name in fields) or any(
            all(re.search(rf"\b{name}\b", result) for name in fields) for result in results
        )

    def _is_native(self, tool: str) -> bool:
        return self.dialect.get_wire_name(tool) in self.conversation.tools


def decode_result(text: str) -> Any:
    """Return the value that a tool result shows, without Kernova's framing and with its tables as lists of objects."""
    framed = re.fullmatch(r"<(untrusted[^>]*)>\n?(.*?)\n?</\1>", text, re.S)
    return _expand_tables(parse_result(framed[2] if framed else text))


def _expand_tables(value: Any) -> Any:
    match value:
        case {"columns": list(columns), "rows": list(rows), **other_fields} if not other_fields:
            return [dict(zip(columns, map(_expand_tables, row), strict=True)) for row in rows]
        case dict():
            return {key: _expand_tables(item) for key, item in value.items()}
        case list():
            return list(map(_expand_tables, value))
    return value

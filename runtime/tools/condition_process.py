"""Checks and evaluates CEL expressions. It runs only as a limited process, because CEL has no cost limit of its own."""

import re
from typing import Any

import cel

from runtime.tools.limited_process import serve_requests

_TYPE_NAMES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}
_FUNCTION_NAMES = {
    *("size", "contains", "startsWith", "endsWith", "matches"),
    *("bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"),
    *("getHours", "getMinutes", "getSeconds", "getMilliseconds"),
}
# `Program.variables` includes the variables that macros bind.
_MACRO_VARIABLE = re.compile(r"\.\s*(?:all|exists|exists_one|filter|map)\s*\(\s*(\w+)")
_SYNTAX_ERROR = re.compile(r"<input>:(\d+):(\d+): (.{,120}?)(?: expecting .*)?$", re.MULTILINE)


def _find_error(expression: str) -> str | None:
    try:
        program = cel.compile(expression)
    except ValueError as error:
        match = _SYNTAX_ERROR.search(str(error))
        return "is not valid CEL" + (f" at line {match[1]}, column {match[2]}: {match[3]}" if match else "")
    variables = set(program.variables())
    for name in sorted(variables - {"args", *_TYPE_NAMES, *_MACRO_VARIABLE.findall(expression)}):
        return f"uses the unknown variable '{name}'. An argument is written args.{name}"
    for name in program.functions():
        if name[0].isalpha() and name not in _FUNCTION_NAMES:
            return f"calls the unknown function '{name}'"
    return None if "args" in variables else "does not use `args`"


def _evaluate(expression: str, arguments: dict[str, Any]) -> bool | None:
    try:
        value = cel.evaluate(expression, {"args": arguments})
    except Exception:
        # The binding raises many built-in types, such as `KeyError` for a missing argument.
        return None
    return value if isinstance(value, bool) else None


def _handle_request(expressions: list[str], arguments: dict[str, Any] | None) -> list[Any]:
    """Return each expression's value for `arguments` or, without arguments, its error."""
    return [_find_error(text) if arguments is None else _evaluate(text, arguments) for text in expressions]


if __name__ == "__main__":
    serve_requests(_handle_request)

"""Finds a mistake that would let a script succeed without making its calls."""

import ast
from collections.abc import Collection


def find_unawaited_call(code: str, function_names: Collection[str]) -> int | None:
    """Return the line of a statement that calls a tool, an async function or `gather` and discards the coroutine."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError, RecursionError, MemoryError:
        # The sandbox reports these.
        return None
    async_names = {node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)}
    sync_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("asyncio"), "gather"))):
                return node.lineno
            case ast.Expr(ast.Call(ast.Name(name))) if (
                name in async_names or name in function_names
            ) and name not in sync_names:
                return node.lineno
    return None

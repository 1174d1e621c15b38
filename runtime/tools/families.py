"""Finds tools that were generated from one template, such as `invoice_comments` and `refund_history`."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable

from cachetools import LRUCache, cached

from runtime.text.strings import compute_digest, dump_compact_json
from runtime.tools.base import Tool
from runtime.tools.ranking import MAX_CACHED_TOOLS

_WORD = re.compile(r"[^\W_]+")
_DESCRIPTION_KEYWORD = re.compile(r'"description":"(?:[^"\\]|\\.)*"')


def split_name(tool: Tool) -> list[str]:
    return _WORD.findall(tool.name.lower())


@cached(
    LRUCache(MAX_CACHED_TOOLS), key=lambda tool: (tool.fingerprint, tool.effect, tool.reusable), lock=threading.Lock()
)
def get_family_key(tool: Tool) -> str:
    """Return a key that tools share if they differ only in their names, and in their names' words within descriptions.

    One member's definition and another's name then determine the other's definition.
    """
    name_words = split_name(tool)
    placeholders = {f"{word}s": f"<{index}>s" for index, word in enumerate(name_words)}
    placeholders |= {word: f"<{index}>" for index, word in enumerate(name_words)}

    def replace_name_words(text: str) -> str:
        return _WORD.sub(lambda match: placeholders.get(match[0].lower(), match[0]), text)

    parameters = _DESCRIPTION_KEYWORD.sub(
        lambda match: replace_name_words(match[0]), dump_compact_json(tool.schema.portable)
    )
    return compute_digest(
        replace_name_words(tool.description), parameters, tool.effect, str(tool.reusable), str(len(name_words))
    )


def group_by_family(tools: Iterable[Tool]) -> dict[str, list[Tool]]:
    families = defaultdict(list)
    for tool in tools:
        families[get_family_key(tool)].append(tool)
    return families

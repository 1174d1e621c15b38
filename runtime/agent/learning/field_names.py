"""Tells the keys of a JSON object that may be field names from those that may be data."""

import re
from collections.abc import Set

from runtime.text.strings import dump_compact_json
from runtime.tools.base import Tool

MAX_NAME_CHARACTERS = 32
MAX_NAME_WORDS = 4

# A word may end in one digit, as in `address2`. More digits suggest an id, a date or an SKU.
_IDENTIFIER = re.compile(r"_{0,2}[A-Za-z]+(?:_[A-Za-z]+)*(?:_?\d)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_COMMON_WORDS = frozenset(
    """account action active address amount archived assignee at attachment attribute author available balance billing
    body brand by cancelled category channel child children city closed code color comment company completed contact
    content cost count country created currency current cursor customer data date day default deleted delivery
    description destination detail discount display due duration email enabled end entries entry error event expires
    external field file first format from fulfillment full group has height history id image index invoice is item key
    kind label language last latitude length level limit line link location longitude max member message meta metadata
    method min modified month more name next note number of offset ok option order origin owner page paid parent path
    payment per phone position postal previous price priority product quantity query rate rating reason record
    reference refund region result role row score shipping size sku slug source start state status stock street subject
    subtotal success summary tag target tax text time timestamp title to total tracking transaction type unit updated
    uri url user username uuid value variant version weight width year zip""".split()  # noqa: SIM905
)


def may_be_field_name(key: str) -> bool:
    """Whether `key` is a short identifier. Any other key is data, or could carry an instruction."""
    return (
        len(key) <= MAX_NAME_CHARACTERS
        and _IDENTIFIER.fullmatch(key) is not None
        and 0 < len(_WORD.findall(key)) <= MAX_NAME_WORDS
    )


def may_be_user_text(key: str) -> bool:
    """Whether `key` could be a phrase or a person's name, even if all its words are common."""
    words = _WORD.findall(key)
    return len(words) >= MAX_NAME_WORDS or (len(words) == 1 and key.istitle())


def build_vocabulary(tool: Tool) -> frozenset[str]:
    """Return the words that reveal nothing about a user: common ones, and those in the definition of `tool`."""
    return _COMMON_WORDS | _split_words(f"{tool.name} {tool.description} {dump_compact_json(tool.schema.portable)}")


def is_in_vocabulary(key: str, vocabulary: Set[str]) -> bool:
    return all(
        word in vocabulary or word.removesuffix("s") in vocabulary or f"{word}s" in vocabulary
        for word in _split_words(key)
    )


def _split_words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}

"""Token counts for budgeting, from the o200k_base vocabulary that ships with Kernova."""

import gzip
import logging
import threading
from array import array
from binascii import a2b_base64
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import accumulate, chain, islice

from cachetools import LRUCache, cached
lazy from tiktoken import Encoding

from runtime.text.strings import clean_text

logger = logging.getLogger(__name__)

# Text is encoded in chunks, because the tokenizer's regular expression fails on a very long run without a separator.
CHUNK_CHARACTERS = 16_384
TOKEN_COUNT_CACHE_SIZE = 20_000

# Part of the o200k_base definition (see data/NOTICE). tiktoken offers it only together with a download.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PLAIN_ALTERNATIVES = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
)
# The look-ahead makes the engine try the alternatives one by one. In a group, the plain ones take a single search.
_SPLIT_PATTERN = rf"(?:{_PLAIN_ALTERNATIVES})|\s+(?!\S)|\s+"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

_token_count_cache: LRUCache[tuple[int, int], int] = LRUCache(TOKEN_COUNT_CACHE_SIZE)
_token_count_cache_lock = threading.Lock()


# A dataclass evaluates its annotations, which would load the library. An alias is not evaluated.
type _Encoding = Encoding


@dataclass(frozen=True)
class _Vocabulary:
    encoding: _Encoding
    # Indexed by token: the number of characters that start in it. A token may hold only part of a character.
    widths: bytes


@cached({}, condition=threading.Condition())
def _load_vocabulary() -> _Vocabulary:
    # Each line holds a token in base64 and its rank, in order of rank.
    lines = gzip.decompress((files("runtime") / "data" / "o200k_base.tiktoken.gz").read_bytes())
    ranks = {a2b_base64(token): rank for rank, token in enumerate(lines.split()[::2])}
    return _Vocabulary(
        Encoding("o200k_base", pat_str=_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}),
        bytes(len(token.translate(None, _CONTINUATION_BYTES)) for token in ranks),
    )


def _encode_chunks(text: str) -> Iterator[list[int]]:
    """Yield the tokens of each chunk of `text`. Special tokens in it are encoded as ordinary text."""
    encoding = _load_vocabulary().encoding
    for start in range(0, len(text), CHUNK_CHARACTERS):
        chunk = clean_text(text[start : start + CHUNK_CHARACTERS])
        try:
            tokens = encoding.encode_ordinary(chunk)
        except BaseException as error:
            # A Rust panic is not an `Exception`, and its class cannot be imported.
            if type(error).__name__ != "PanicException":
                raise
            logger.warning("The tokenizer failed; counting one token for each byte of a chunk")
            tokens = [encoding.encode_single_token(bytes([byte])) for byte in chunk.encode()]
        yield tokens


def _iter_token_widths(text: str) -> Iterator[int]:
    return map(_load_vocabulary().widths.__getitem__, chain.from_iterable(_encode_chunks(text)))


def _build_cache_key(text: str) -> tuple[int, int]:
    return hash(text), len(text)


@cached(_token_count_cache, key=_build_cache_key, lock=_token_count_cache_lock)
def count_tokens(text: str) -> int:
    """Count the tokens of `text`. Recent counts are cached by hash, so the cache retains no text."""
    return sum(map(len, _encode_chunks(text)))


def tokenize_text(text: str) -> array[int]:
    tokens = array("I")
    for chunk in _encode_chunks(text):
        tokens.fromlist(chunk)
    with _token_count_cache_lock:
        _token_count_cache[_build_cache_key(text)] = len(tokens)
    return tokens


def compute_token_boundaries(tokens: array[int]) -> array[int]:
    """Return the character offset at which each of `tokens` starts, followed by the text's length.

    A character that spans several tokens belongs to the first, so slicing at a boundary never splits one.
    """
    return array("I", accumulate(map(_load_vocabulary().widths.__getitem__, tokens), initial=0))


def fits_by_byte_count(text: str, max_tokens: int) -> bool:
    """Return whether `text` has at most `max_tokens` bytes, which proves that it has no more tokens than that."""
    return len(text) <= max_tokens and len(clean_text(text).encode()) <= max_tokens


def fits_token_limit(text: str, max_tokens: int) -> bool:
    return fits_by_byte_count(text, max_tokens) or count_tokens(text) <= max_tokens


def truncate_tokens(text: str, max_tokens: int) -> str:
    """Return the longest prefix of `text` within `max_tokens`. The rest is not tokenised."""
    if fits_by_byte_count(text, max_tokens):
        return text
    for token_count in range(max_tokens, 0, -1):
        prefix = text[: sum(islice(_iter_token_widths(text), token_count))]
        # Completing the last character, or splitting a word, can take more tokens than were kept.
        if fits_token_limit(prefix, max_tokens):
            return prefix
    return ""

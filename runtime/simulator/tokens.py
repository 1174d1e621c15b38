"""Token counts: o200k_base scaled by a factor per provider, since no two providers count alike."""

import base64
import functools
import gzip
import hashlib
import threading
from pathlib import Path

import tiktoken

from runtime.simulator.models import PROVIDERS

_VOCABULARY_PATH = Path(__file__).parent.parent / "data" / "o200k_base.tiktoken.gz"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SLICE_LENGTH = 16_384  # tiktoken overflows its stack on a very long run of one character
_MAX_CACHE_SIZE = 100_000

_load_lock = threading.Lock()
_token_counts: dict[bytes, int] = {}  # keyed by digest, so that the cache does not retain the text


@functools.cache
def _build_encoding() -> tiktoken.Encoding:
    lines = map(bytes.split, gzip.decompress(_VOCABULARY_PATH.read_bytes()).splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    return tiktoken.Encoding("simulator", pat_str=_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})


def load_encoding() -> tiktoken.Encoding:
    with _load_lock:
        return _build_encoding()


def count_tokens(provider: str, text: str) -> int:
    digest = hashlib.sha256(text.encode()).digest()
    token_count = _token_counts.get(digest)
    if token_count is None:
        if len(_token_counts) >= _MAX_CACHE_SIZE:
            _token_counts.clear()
        encode = load_encoding().encode_ordinary
        token_count = _token_counts[digest] = sum(len(encode(chunk)) for chunk in split_text(text, _SLICE_LENGTH))
    scaled = token_count * PROVIDERS[provider].token_factor
    return int(scaled) if scaled > token_count else round(scaled)


def split_text(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(0, len(text), length)]

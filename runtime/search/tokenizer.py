"""Splits text in any script into search terms."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex
from Stemmer import Stemmer

# A query is often a task's whole goal, which may contain a pasted document.
MAX_QUERY_CHARACTERS = 8_000

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_SPACED = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# The bounds keep a blob such as base64 from becoming one enormous word.
_WORD = regex.compile(rf"{_UNSPACED}{{1,64}}|{_SPACED}{{1,64}}(?:[-_./'’]{_SPACED}{{1,64}}){{0,7}}", regex.V1)
_PART = regex.compile(r"\p{N}+|\p{Lu}{2,}s(?!\p{Ll})|\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{L}\p{M}--\p{Lu}]+", regex.V1)
_IS_UNSPACED = regex.compile(_UNSPACED).match
_CONTRACTION = regex.compile(r"(?i)(?:n['’]t|['’](?:s|m|d|re|ve|ll))$")
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}])\p{Mn}+")
_STOP_WORDS = """
    a about also am an and any are as at be been being but by can could did do does for from had has have he her here
    him his how i if in into is it its just me might my of on or our please shall she should so some such than that
    the their them then there these they this those to us very was we were what when where which while who whom why
    will with would you your
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())
# Distinguishes a stop word such as "us" from the stem of another word.
_STOP_WORD_PREFIX = "*"


def lowercase_preserving_offsets(text: str) -> str:
    """Return `text` in lower case, with each character at its original offset and mapped regardless of context."""
    return text.lower() if text.isascii() else text.replace("İ", "i").lower().replace("ς", "σ")


def split_words(text: str) -> list[str]:
    """Return the words of `text` unchanged. A compound such as `crm.get_contact` or `AB-1042` is one word."""
    return _WORD.findall(text)


def split_word_parts(word: str) -> list[str]:
    """Return the lower-case parts of `word`: for a script without spaces, its unigrams and bigrams."""
    if _IS_UNSPACED(word):
        return [*word, *(word[index : index + 2] for index in range(len(word) - 1))]
    return _split_spaced_word(word)


def _split_spaced_word(word: str) -> list[str]:
    if "'" in word or "’" in word:
        word = _CONTRACTION.sub("", word)
    return list(map(lowercase_preserving_offsets, _PART.findall(word)))


def stem_word(part: str) -> str:
    if part[-1:].isdigit():
        return part
    # A stemmer is cheap to make and unsafe to share between threads.
    return str(Stemmer("english", 0).stemWord(part))


def extract_search_terms(text: str) -> list[str]:
    """Return case-folded stems without accents, and prefixed stop words. A compound also yields its joined form."""
    return [term for word in split_words(unicodedata.normalize("NFKC", text)) for term in _extract_word_terms(word)]


def extract_query_terms(query: str) -> list[str]:
    """Return the search terms of `query`, without stop words unless it has nothing else, as in "The Who" or "IT"."""
    terms = extract_search_terms(query)
    return [term for term in terms if not term.startswith(_STOP_WORD_PREFIX)] or terms


def iter_ngrams(text: str) -> Iterator[str]:
    """Yield the character 4-grams of each word, which match across misspellings and concatenated names."""
    for word in split_words(text):
        for part in split_word_parts(word):
            if len(part) > 2 and part not in STOP_WORDS:
                padded = f" {part} "
                yield from (padded[index : index + 4] for index in range(len(padded) - 3))


@lru_cache(maxsize=20_000)
def _extract_word_terms(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED(word):
        return tuple(split_word_parts(word))
    if not word.isascii():
        word = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word)))
    parts = _split_spaced_word(word)
    if len(parts) > 1:
        parts.append("".join(parts))
    return tuple(map(_normalize_part, parts))


def _normalize_part(part: str) -> str:
    return _STOP_WORD_PREFIX + part if part in STOP_WORDS else stem_word(part.casefold())

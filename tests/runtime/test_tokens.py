import base64
import gzip
from importlib.resources import files

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken_ext import openai_public

from runtime.simulator import tokens as simulated
from runtime.text import tokens
from runtime.text.tokens import compute_token_boundaries, count_tokens, fits_token_limit, tokenize_text, truncate_tokens

any_text = st.text(st.characters(exclude_categories=()), max_size=200)


@pytest.fixture
def encoded_chunks(monkeypatch):
    """Every chunk that reaches the tokenizer."""
    chunks, encode = [], tiktoken.Encoding.encode_ordinary
    monkeypatch.setattr(tiktoken.Encoding, "encode_ordinary", lambda *call: chunks.append(call[1]) or encode(*call))
    return chunks


def test_the_encoding_is_tiktokens_own_o200k_base(monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    assert openai_public.o200k_base()["pat_str"] == tokens._SPLIT_PATTERN.replace(
        f"(?:{tokens._PLAIN_ALTERNATIVES})", tokens._PLAIN_ALTERNATIVES
    )
    lines = gzip.decompress((files("runtime") / "data/o200k_base.tiktoken.gz").read_bytes()).splitlines()
    for token, rank in map(bytes.split, [*lines[::997], lines[-1]]):
        assert tokens._load_vocabulary().encoding.encode_single_token(base64.b64decode(token)) == int(rank)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([" ", "  ", "\n", "\r\n", "\t", "'LL", "Ab", "1234", "/", "é"]) | st.text()).map("".join)
)
def test_the_grouped_pattern_gives_the_tokens_of_the_published_one(text):
    # The simulator has the pattern as it was published.
    assert list(tokenize_text(text)) == simulated.load_encoding().encode_ordinary(tokens.clean_text(text))


@pytest.mark.parametrize(("text", "count"), [("", 0), ("hello world", 2), ("<|endoftext|>", 7)])
def test_all_content_counts_as_ordinary_text(text, count):
    assert count_tokens(text) == count


@pytest.mark.parametrize("character", [" ", "a", "\n"])
def test_a_long_run_of_one_character_is_counted_in_chunks(character, encoded_chunks):
    assert count_tokens(character * 1_000_000) > 1_000
    assert max(map(len, encoded_chunks)) == tokens.CHUNK_CHARACTERS


def test_a_tokenizer_panic_falls_back_to_an_upper_bound(monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})

    monkeypatch.setattr(tiktoken.Encoding, "encode_ordinary", panic)
    assert count_tokens("panic é") == 8


def test_a_text_is_tokenised_once_and_not_retained(encoded_chunks):
    assert count_tokens("only once " * 9) == count_tokens("".join(["only once "] * 9))
    assert len(compute_token_boundaries(tokenize_text("paged first"))) - 1 == count_tokens("paged first")
    assert len(encoded_chunks) == 2
    assert all(isinstance(part, int) for key in tokens._token_count_cache for part in key)


def test_fits_token_limit_tokenises_only_when_the_byte_count_is_inconclusive(encoded_chunks):
    assert fits_token_limit("short enough", 12)
    assert not encoded_chunks
    assert fits_token_limit("short enough", 2)
    assert not fits_token_limit("𐍈𐍈", 2)


def test_truncation_leaves_the_rest_untokenised(encoded_chunks):
    assert truncate_tokens("one two three " * 100_000, 2) == "one two"
    assert sum(map(len, encoded_chunks)) < 2 * tokens.CHUNK_CHARACTERS


@settings(derandomize=True, deadline=None)
@given(any_text, st.integers(-1, 300))
def test_truncation_returns_a_prefix_that_fits(text, limit):
    prefix = truncate_tokens(text, limit)
    assert text.startswith(prefix)
    assert count_tokens(prefix) <= max(limit, 0)
    assert (prefix == text) == (count_tokens(text) <= max(limit, 0))
    assert compute_token_boundaries(tokenize_text(text))[-1] == len(text)

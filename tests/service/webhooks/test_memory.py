"""Peak allocations while a large signed body is read, as a multiple of its size."""

import tracemalloc
from contextlib import contextmanager
from urllib.parse import parse_qs, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.models import Task
from tests.service.webhooks.helpers import FORM_CONTENT_TYPE, deliver_event, get_status_and_code
from webhooks.inbound import intake, payloads
from webhooks.inbound.payloads import parse_payload


@contextmanager
def assert_peak_below(byte_count):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < byte_count
    finally:
        tracemalloc.stop()


def test_a_form_full_of_escapes_is_decoded_in_a_small_multiple_of_its_size():
    body = b"text=" + b"%41b" * 400_000
    with assert_peak_below(5 * len(body)):
        assert parse_payload(FORM_CONTENT_TYPE, body) == {"text": "Ab" * 400_000}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "é b", ""]), st.text("a +%=&é😀")), min_size=1))
def test_a_form_is_read_as_the_standard_library_reads_it(fields):
    body = urlencode(fields)
    expected = parse_qs(body, keep_blank_values=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(payloads, "_DECODED_CHUNK_BYTES", 2)
        assert parse_payload(FORM_CONTENT_TYPE, body.encode()) == {
            name: values[0] if len(values) == 1 else values for name, values in expected.items()
        }


def test_a_body_of_millions_of_empty_objects_is_refused_before_they_are_built(hook):
    body = b"[" + b"{}," * 3_000_000 + b"{}]"
    with assert_peak_below(10 * len(body)):
        response = deliver_event(hook, body)
    assert (get_status_and_code(response), Task.objects.count()) == ((400, "invalid_body"), 0)
    assert "1,000,000 values" in response.text


@pytest.mark.parametrize(
    ("size", "expected"), [(100, (False, False)), (100_000, (True, False)), (2_000_000, (False, True))]
)
def test_only_one_large_body_is_in_parsed_form_at_a_time(hook, monkeypatch, size, expected):
    lock_states = []

    def record_lock_state(*arguments):
        lock_states.append((intake._parse_lock.locked(), intake._large_parse_lock.locked()))
        return parse_payload(*arguments)

    monkeypatch.setattr(intake, "parse_payload", record_lock_state)
    assert deliver_event(hook, b"{}".ljust(size)).status_code == 202
    assert lock_states == [expected]

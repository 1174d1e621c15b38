"""Schemas whose compilation or validation is superlinear."""

import jsonschema_rs
import psutil
import pytest

from runtime.tools.schema import ParameterSchema, UnusableSchema

STRING = {"type": "string"}
BACKTRACKING_PATTERN = "^((?=a)a+)+$"
BACKTRACKING_INPUTS = ["a" * 24 + f"!{index}" for index in range(1000)]


def build_schema(parameter, **keywords):
    return {"type": "object", "properties": {"a": parameter}, **keywords}


def find_validator_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "validator_process" in " ".join(child.cmdline())]


@pytest.fixture
def forbid_in_process_validation(monkeypatch):
    """The validator holds the GIL, so it must not get these schemas in this process."""
    monkeypatch.setattr(jsonschema_rs, "validator_for", lambda *_, **__: pytest.fail("validated in this process"))


@pytest.mark.usefixtures("forbid_in_process_validation")
@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ({"items": {"not": {"pattern": BACKTRACKING_PATTERN}}}, BACKTRACKING_INPUTS),
        ({"patternProperties": {BACKTRACKING_PATTERN: STRING}}, dict.fromkeys(BACKTRACKING_INPUTS, 1)),
        ({"propertyNames": {"not": {"pattern": BACKTRACKING_PATTERN}}}, dict.fromkeys(BACKTRACKING_INPUTS, 1)),
        ({"not": {"anyOf": [{"contains": {"const": f"x{index}"}} for index in range(10_000)]}}, [0] * 200_000),
    ],
    ids=["pattern", "patternProperties", "propertyNames", "combinators"],
)
def test_validation_stops_at_its_limit_and_the_next_one_succeeds(parameter, value):
    schema = ParameterSchema(build_schema(parameter))
    assert "could not be validated within" in schema.find_argument_error({"a": value})
    assert schema.find_argument_error({}) is None


@pytest.mark.usefixtures("forbid_in_process_validation")
@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        (build_schema({"pattern": r"^(?!\.)\p{L}+$"}), "é", "1"),
        (build_schema({"uniqueItems": True}), [[index] for index in range(20_000)], [[1], [1]]),
        (build_schema({"format": "regex"}, **{"$schema": "http://json-schema.org/draft-07/schema#"}), "a+", "("),
        (build_schema({"allOf": [{"properties": {"x": STRING}}], "unevaluatedProperties": False}), {"x": ""}, {"y": 1}),
    ],
    ids=["pattern", "uniqueItems", "format", "unevaluatedProperties"],
)
def test_expensive_keywords_are_still_enforced(parameters, valid, invalid):
    schema = ParameterSchema(parameters)
    assert schema.find_argument_error({"a": valid}) is None
    assert schema.find_argument_error({"a": invalid})


@pytest.mark.usefixtures("forbid_in_process_validation")
def test_a_schema_that_is_expensive_to_compile_is_unusable():
    patterns = [{"pattern": rf"^\p{{L}}{{150}}{index}$"} for index in range(5000)]
    with pytest.raises(UnusableSchema, match="could not be compiled within"):
        ParameterSchema(build_schema({"not": {"anyOf": patterns}}))


def test_inlining_is_limited_even_when_its_output_is_small():
    definitions = {"large": {"enum": [None] * 50_000}}
    with pytest.raises(UnusableSchema, match="with its references inlined"):
        ParameterSchema(build_schema({"anyOf": [{"$ref": "#/$defs/large"}] * 100}, **{"$defs": definitions}))


def test_a_validator_process_is_reused_and_replaced_when_it_has_exited():
    schema = ParameterSchema(build_schema({"pattern": "^a$"}))
    processes = find_validator_processes()
    assert schema.find_argument_error({"a": "a"}) is None
    assert find_validator_processes() == processes != []
    for process in processes:
        process.kill()
    psutil.wait_procs(processes)
    assert schema.find_argument_error({"a": "a"}) is None

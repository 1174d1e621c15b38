import pickle
import traceback
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator

from runtime.text.input_errors import InvalidInput, validate_input


class PhaseInput(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    limit: int | list[int] = 0

    @field_validator("model")
    @classmethod
    def validate_model(cls, value):
        if value == "nested":
            raise InvalidInput("[2].id", "is unknown")
        if value != "cheap":
            raise ValueError("is not in the catalogue")
        return value


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({}, "loop[0].model: is required"),
        ({"modle": "cheap"}, "loop[0].modle: unknown key"),
        ({"model": "other"}, "loop[0].model: is not in the catalogue"),
        ({"model": "nested"}, "loop[0].model[2].id: is unknown"),
        ({"model": "cheap", "limit": None}, "loop[0].limit: should be a valid integer"),
        (3, "loop[0]: should be an object"),
    ],
)
def test_the_error_has_a_readable_path_and_cause(phase, message):
    with pytest.raises(InvalidInput) as caught:
        validate_input(TypeAdapter(dict[str, list[PhaseInput]]), {"loop": [phase]})
    assert str(caught.value) == message
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        (Annotated[tuple[int, ...], Field(max_length=2)], [1, 2, 3], "should have at most 2 items, not 3"),
        (Annotated[dict[str, int], Field(min_length=1)], {}, "should have at least 1 item, not 0"),
        (date, "01/02/2027", "should be a valid date, written like 2027-01-31"),
        (Annotated[str, Field(max_length=2)], "abc", "should have at most 2 characters"),
        (Annotated[Decimal, Field(decimal_places=1)], "0.12", "should have no more than 1 decimal place"),
    ],
)
def test_a_cause_names_no_python_type(schema, value, cause):
    with pytest.raises(InvalidInput) as caught:
        validate_input(TypeAdapter(schema), value)
    assert caught.value.cause == cause


def test_valid_input_comes_back_typed():
    assert validate_input(PhaseInput, {"model": "cheap"}) == PhaseInput(model="cheap")


def test_the_rejected_value_is_not_quoted():
    data = {"model": "cheap", "limit": "sk-planted"}
    with pytest.raises(InvalidInput) as caught:
        validate_input(PhaseInput, data)
    assert "sk-planted" not in "".join(traceback.format_exception(caught.value))

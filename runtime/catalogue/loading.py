import re
import unicodedata
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from runtime.catalogue.inheritance import clear_replaced_entries
from runtime.catalogue.schema import Catalogue
from runtime.text.input_errors import InvalidInput, validate_input

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_INSTALLED_FILE = _PACKAGE_DIRECTORY / "data" / "models.yaml"
SHIPPED_FILE = _INSTALLED_FILE if _INSTALLED_FILE.exists() else _PACKAGE_DIRECTORY.parent / "config" / "models.yaml"
_EXTENDS_HINT = "To add to the shipped catalogue instead, begin the file with `extends: shipped`."


class CatalogueError(Exception):
    """The catalogue is invalid. The message names the file, the key and the cause."""


class _StrictLoader(yaml.SafeLoader):
    def scan_plain(self) -> yaml.ScalarToken:
        """Reject invisible characters, such as a pasted no-break space, which YAML treats as a letter."""
        line = self.line + 1
        token: yaml.ScalarToken = super().scan_plain()
        if invisible_character := next(
            (character for character in token.value if character != "\n" and not character.isprintable()), None
        ):
            name = unicodedata.name(invisible_character, "control character").lower()
            raise ValueError(f"line {line} holds an invisible {name}; type it again")
        return token

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject duplicate keys, of which PyYAML silently keeps the last, and numbers that contain a comma."""
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for (previous_key, _), (key, value) in pairwise(node.value):
            if node.flow_style and value.value == "" and str(key.value)[:1].isdigit():
                # `{input: 2,50}` is, to YAML, an input of 2 and a key named 50.
                cause = f"the number on line {key.start_mark.line + 1} holds a comma; write numbers like 2.50 or 200000"
                raise InvalidInput(previous_key.value, cause)
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise InvalidInput(key.value, f"appears twice, again on line {key.start_mark.line + 1}")
            seen_keys.add(str(key.value))
        return node


def _construct_decimal_integer(loader: _StrictLoader, node: yaml.ScalarNode) -> int | str:
    """Parse only decimal integers. YAML would read 010 as 8 and 1:30 as 90."""
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9](_?[0-9])*)", node.value) else str(node.value)


# A date, or a number in another base, stays text until validation, whose error names the key.
_StrictLoader.add_constructor("tag:yaml.org,2002:int", _construct_decimal_integer)
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        return yaml.load(file, _StrictLoader)


def _resolve_extends(data: Any) -> Any:
    if data is None:
        raise ValueError(f"the file is empty; it needs providers, models and tiers. {_EXTENDS_HINT}")
    if not isinstance(data, dict):
        return data
    if "extends" in data:
        if data.pop("extends") != "shipped":
            raise InvalidInput("extends", "should be 'shipped'")
        shipped = _read_yaml(SHIPPED_FILE)
        clear_replaced_entries(shipped, data)
        return _merge_overrides(shipped, data)
    missing_keys = [name for name, field in Catalogue.model_fields.items() if field.is_required() and name not in data]
    # If there is also an unknown key, the more likely cause is a misspelling.
    if missing_keys and data.keys() <= Catalogue.model_fields.keys():
        raise InvalidInput(missing_keys[0], f"is required. {_EXTENDS_HINT}")
    return data


def _merge_overrides(shipped: Any, overrides: Any) -> Any:
    """Merge mappings recursively; any other override replaces. Its keys come first, as `families` requires."""
    if not (isinstance(shipped, dict) and isinstance(overrides, dict)):
        return overrides
    return {
        key: _merge_overrides(shipped.get(key), overrides[key]) if key in overrides else shipped[key]
        for key in overrides | shipped
    }


def load_catalogue(path: str | Path | None = None) -> Catalogue:
    """Read and validate the catalogue at `path`, by default the shipped one. Raises `CatalogueError`."""
    path = Path(path or SHIPPED_FILE).expanduser()
    try:
        return validate_input(Catalogue, _resolve_extends(_read_yaml(path)))
    except OSError as error:
        raise CatalogueError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CatalogueError(f"{path}: {error}") from None

"""Reads `.env`. An error names the line but never quotes it, since it may hold a key."""

import io
import logging
import os
import re
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured
from dotenv import dotenv_values

_NOT_UTF8_MESSAGE = "this is not UTF-8 text. Save the file as UTF-8."

# dotenv parses one line at a time here, so its warning about an invalid line would always name line 1.
logging.getLogger("dotenv").setLevel(logging.ERROR)


def load_env_file() -> None:
    """Add the variables of `.env` to the environment. Variables that are already set take precedence."""
    configured_path = os.environ.get("KERNOVA_ENV_FILE")
    if configured_path or Path(".env").is_file():
        for name, value in read_env_file(Path(configured_path or ".env").expanduser()).items():
            try:
                os.environ.setdefault(name, value)
            except UnicodeEncodeError:
                raise ImproperlyConfigured(f"The value of {name} needs a UTF-8 locale. Set LANG=C.UTF-8.") from None


def read_env_file(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ImproperlyConfigured(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ImproperlyConfigured(f"{path}, line {line_number}: {_NOT_UTF8_MESSAGE}") from None
    variables: dict[str, str] = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            variables |= _parse_line(line)
        except ValueError as error:
            raise ImproperlyConfigured(f"{path}, line {line_number}: {error}") from None
    return variables


def _parse_line(line: str) -> dict[str, str]:
    """Return the variable that `line` sets, if any. Raise `ValueError`, without quoting `line`, if it is invalid."""
    if "\x00" in line:
        raise ValueError(_NOT_UTF8_MESSAGE)
    if not line.strip() or line.lstrip().startswith("#"):
        return {}
    name, value = next(iter(dotenv_values(stream=io.StringIO(line), interpolate=False).items()), ("", None))
    if value is None or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError(
            "write it as NAME=value, with any quotes closed before the line break, or start it with # to make it a "
            "comment."
        )
    if re.search(r"[\x00-\x1f]", value):
        raise ValueError("the value holds a line break or control character. Use single quotes around a \\.")
    if value.startswith(tuple("“”„‘’")):
        raise ValueError("the value is in curly quotes. Use straight quotes, or none.")
    if "${" in value and not line.partition("=")[2].lstrip().startswith("'"):
        raise ValueError("${…} is not expanded. Write the value out, or put it in single quotes to keep it as it is.")
    # Kernova's own names are upper-case, but a tool's availability rule may use a name as it is written.
    return {name: value, name.upper(): value}

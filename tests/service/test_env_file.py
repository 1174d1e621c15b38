import os
import subprocess
import sys
import traceback

import pytest
from django.core.exceptions import ImproperlyConfigured

from kernova_site.env_file import load_env_file, read_env_file
from tests.service.engine import MANAGE_PY_PATH


@pytest.mark.parametrize(
    "line",
    [
        "API_KEY=$a#b$c",
        "\ufeffAPI_KEY=$a#b$c\r\n",
        'API_KEY="$a#b$c"',
        "  API_KEY = '$a#b$c'  # rotated in May",
        "export API_KEY=$a#b$c # rotated in May",
        "api_key=$a#b$c",
        "# a comment\n\nAPI_KEY=\nAPI_KEY=$a#b$c\n\n",
    ],
)
def test_every_supported_line_syntax_parses_to_the_same_value(tmp_path, line):
    (tmp_path / ".env").write_bytes(line.encode())
    assert read_env_file(tmp_path / ".env")["API_KEY"] == "$a#b$c"


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b"API_KEY: hunter2", "NAME=value"),
        (b"hunter2", "NAME=value"),
        (b"$env:API_KEY=hunter2", "NAME=value"),
        (b'API_KEY="hunter2', "quotes closed"),
        (b'API_KEY="hunter2\nOTHER=b"', "line break"),
        (b'API_KEY="C:\\new\\hunter2"', "single quotes"),
        ("API_KEY=“hunter2”".encode(), "curly quotes"),
        (b"API_KEY=${hunter2}", "not expanded"),
        (b"API_KEY=hunter2\xe9", "UTF-8"),
        ("API_KEY=hunter2".encode("utf-16"), "UTF-8"),
        ("API_KEY=hunter2".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_an_unreadable_line_is_named_by_number_and_never_quoted(tmp_path, line, expected_message):
    (tmp_path / ".env").write_bytes(b"FIRST='${kept}'\r\n\r\n" + line)
    with pytest.raises(ImproperlyConfigured, match=f"line 3: .*{expected_message}") as raised:
        read_env_file(tmp_path / ".env")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)).replace(str(tmp_path), "")


def test_a_set_variable_takes_precedence_and_only_a_configured_file_must_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"FIRST": "set"})
    load_env_file()
    (tmp_path / ".env").write_text("FIRST=file\nSECOND=file")
    load_env_file()
    assert os.environ == {"FIRST": "set", "SECOND": "file"}
    os.environ["KERNOVA_ENV_FILE"] = "missing.env"
    with pytest.raises(ImproperlyConfigured, match=r"missing\.env: No such file"):
        load_env_file()


def test_a_value_that_the_locale_cannot_encode_is_named_and_not_quoted(tmp_path):
    (tmp_path / ".env").write_text("TOKEN=grüße", encoding="utf-8")
    ascii_locale_variables = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = subprocess.run(
        [sys.executable, MANAGE_PY_PATH, "check"], cwd=tmp_path, env=ascii_locale_variables, capture_output=True
    )
    assert result.stderr == b"kernova: The value of TOKEN needs a UTF-8 locale. Set LANG=C.UTF-8.\n"

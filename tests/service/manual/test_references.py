"""Everything that the documentation names exists, and every variable and command is documented."""

import re
import uuid
from importlib.util import find_spec
from urllib.parse import urlsplit

from django.core.management import get_commands, load_command_class
from django.urls import is_valid_path

from tests.service.manual.pages import PAGES, ROOT, get_anchors, list_code_blocks, list_inline_tokens


def find_in_docs(pattern, pages=PAGES):
    """Return the matches of `pattern` in the inline code and code blocks of `pages`."""
    code = [token.content for page in pages for token in list_inline_tokens(page, "code_inline")]
    code += [block.text.replace("\\\n", "") for block in list_code_blocks() if block.page in pages]
    matches = {match for text in code for match in re.findall(pattern, text, re.MULTILINE)}
    assert matches, f"The documentation has no match for {pattern}"
    return matches


def find_in_source(pattern, directory):
    return {match for path in (ROOT / directory).rglob("*.py") for match in re.findall(pattern, path.read_text())}


def list_local_links(page):
    urls = (
        urlsplit(token.attrs.get("href") or token.attrs["src"])
        for token in list_inline_tokens(page, "link_open", "image")
    )
    return [((PAGES[page].parent / (url.path or page)).resolve(), url.fragment) for url in urls if not url.scheme]


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        f"{page}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in list_local_links(page)
        if not target.exists() or (anchor and anchor not in get_anchors(target.name))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert PAGES.keys() - {target.name for target, _ in list_local_links("README.md")} == {"README.md"}


def test_the_variables_that_are_read_are_those_in_the_manual():
    settings = find_in_source(r'(?:\(|\[)"(KERNOVA_\w+|\w+_URL)"', "kernova_site")
    test_variables = find_in_source(r'"(KERNOVA_TEST_\w+)"', "tests")
    assert find_in_docs(r"^(KERNOVA_\w+|DATABASE_URL|REDIS_URL)$", ["configuration.md"]) == settings
    assert find_in_docs(r"KERNOVA_TEST_\w+", ["contributing.md"]) == test_variables
    assert find_in_docs(r"KERNOVA_\w+") <= settings | test_variables


def test_documented_commands_and_options_exist_and_every_command_is_documented():
    apps, documented_commands = get_commands(), find_in_docs(r"(?:^|[ /])kernova ([a-z_]+)([^#\n]*)")
    assert {name for name, app in apps.items() if (ROOT / app).is_dir()} - {
        name for name, _ in documented_commands
    } == set()
    for name, arguments in documented_commands:
        usage = load_command_class(apps[name], name).create_parser("kernova", name).format_help()
        assert set(re.findall(r"--[\w-]+", arguments)) <= set(re.findall(r"--[\w-]+", usage)), name


def test_the_make_targets_modules_and_files_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert find_in_docs(r"\bmake ([\w-]+)") <= set(targets)
    assert [module for module in find_in_docs(r"python -m ([\w.]+)") if not find_spec(module)] == []
    directories = "|".join(re.escape(path.name) for path in ROOT.glob("*/") if path.is_dir() and path.name[0] != ".")
    paths = find_in_docs(rf"^(?:{directories}|\.ci)/(?:\w[\w./-]*)?$")
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_paths_exist():
    def is_routed(path):
        return any(is_valid_path(re.sub(r"\{\w+\}|\$\w+", str(example), path)) for example in (uuid.uuid4(), 1))

    paths = find_in_docs(r"(/api/[\w/{}$-]*[\w}])(?![\w/{}$-])")
    assert [path for path in paths - {"/api/v1/internal"} if not is_routed(path)] == []

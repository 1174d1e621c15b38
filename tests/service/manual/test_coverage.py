"""Every code block of the documentation is run by a test, or is listed here with the reason."""

import pytest

from tests.service.manual import test_deployment, test_examples  # noqa: F401 (Importing them fills TESTED_SELECTORS.)
from tests.service.manual.pages import ROOT, TESTED_SELECTORS, list_code_blocks

# These need neither Django nor a server, so the runtime's tests run them.
RUNTIME_TEST_FILES = {
    "library.md: from runtime": "tests/runtime/test_router.py",
    "agent-library.md: from runtime": "tests/runtime/agent/test_resuming.py",
    "clouds.md: extends: shipped": "tests/runtime/providers/test_clouds.py",
    "models.md: extends: shipped": "tests/runtime/test_catalogue.py",
    "scripts.md: final_answer": "tests/runtime/agent/test_scripts.py",
    "tools.md: def quote": "tests/runtime/tools/test_plugins.py",
    "tools.md: kernova.plugins": "tests/runtime/tools/test_plugins.py",
}

UNTESTED_REASONS = {
    "README.md: make run": "`make test` is this suite, and test_serve.py runs the demo that `make run` starts.",
    "benchmarks.md: python -m benchmarks.": "They take minutes, and some need data sets that are not in the project.",
    "contributing.md: KERNOVA_TEST_MODEL_URL": "It needs a real model.",
    "deployment.md: python3 -m venv": "It writes to /opt. .ci/check-wheel makes the same install elsewhere.",
    "deployment.md: listen 443": "It needs nginx and a certificate. test_processes.py sends the headers that it sets.",
    "gateway.md: model_provider": "It configures the Codex CLI, which the project does not install.",
    "gateway.md: model_id": "It configures llm, which the project does not install.",
    "operations.md: celery -A kernova_site worker": "They do not exit. test_celery.py runs each of these commands.",
    "deployment.md: docker compose": "It needs a Docker engine.",
}


def test_each_block_is_run_or_listed_exactly_once():
    selectors = [*TESTED_SELECTORS, *RUNTIME_TEST_FILES, *UNTESTED_REASONS]
    counts = {f"{block.page}:{block.line}": sum(map(block.matches_selector, selectors)) for block in list_code_blocks()}
    assert {location: count for location, count in counts.items() if count != 1} == {}
    assert [
        selector for selector in selectors if not any(block.matches_selector(selector) for block in list_code_blocks())
    ] == []


@pytest.mark.parametrize(("selector", "test_file"), RUNTIME_TEST_FILES.items())
def test_each_listed_runtime_test_reads_its_page(selector, test_file):
    assert f'"{selector.partition(":")[0]}"' in (ROOT / test_file).read_text()

import pytest

from tests.service.manual.pages import get_block_text


@pytest.fixture
def blocks(request):
    return [get_block_text(selector) for selector in request.param]

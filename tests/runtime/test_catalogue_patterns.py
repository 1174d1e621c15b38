import pytest
import yaml

from runtime.catalogue import load_catalogue
from runtime.catalogue.loading import SHIPPED_FILE, CatalogueError


@pytest.mark.parametrize("list_name", ["allow", "deny"])
def test_a_malformed_tool_pattern_is_rejected_with_its_path(tmp_path, list_name):
    path = tmp_path / "models.yaml"
    policy = {list_name: ["product.*", "backend.refund(amount>100)"]}
    path.write_text(yaml.safe_dump(yaml.safe_load(SHIPPED_FILE.read_text()) | {"tool_policy": policy}, sort_keys=False))

    with pytest.raises(CatalogueError, match=rf"tool_policy\.{list_name}\[1\]: is not a tool name or a glob"):
        load_catalogue(path)

"""The API returns 503 while the database cannot store writes, and recovers afterwards."""

import pytest

from agents.models import Playbook, Task
from tests.service.operations.test_readiness import make_database_read_only, simulate_full_disk
from tests.service.webhooks.helpers import deliver_event, make_hook

LARGE_TEXT = "word " * 19_000


@pytest.mark.parametrize("storage_failure", [make_database_read_only, simulate_full_disk])
def test_writes_return_503_and_reads_succeed(transactional_db, storage_failure, api, admin_client, tenant):
    hook = make_hook(api, goal=LARGE_TEXT)
    playbook = {"name": "Refunds", "content": LARGE_TEXT}
    admin_client.raise_request_exception = False

    with storage_failure():
        responses = [
            api.post("/api/v1/tasks", {"goal": LARGE_TEXT}),
            api.post("/api/v1/playbooks", playbook),
            api.post("/api/v1/agents", {"name": "new", "instructions": LARGE_TEXT}),
            deliver_event(hook),
        ]
        admin_response = admin_client.post("/admin/agents/playbook/add/", playbook | {"tenant": tenant.pk})
        assert api.get("/api/v1/tasks").status_code == 200

    for response in responses:
        assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
        assert "cannot store" in response.json()["error"]["message"]
    assert admin_response.status_code == 503
    assert (Task.objects.count(), Playbook.objects.count()) == (0, 0)
    assert api.post("/api/v1/tasks", {"goal": LARGE_TEXT}).status_code == 202

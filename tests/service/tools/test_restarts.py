"""Real `kernova serve` processes that are killed during an approval or an external write."""

import subprocess
import threading

from runtime.simulator import Call
from tests.mcp_servers import run_git
from tests.service.tools.helpers import build_internal_servers_path, get_tool_results
from tests.waiting import wait_until


def start_server(kernova, **variables):
    return kernova("serve", "--port", "0", **variables).wait_until_ready()


def wait_for_task(client, task):
    return client.get(f"/api/v1/tasks/{task['id']}?wait=60").json()


def list_server_processes(repository):
    listing = subprocess.run(["ps", "-Aww", "-o", "args="], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(repository) in line]


def test_an_agent_commits_exactly_once_after_an_approval_that_outlives_the_server(
    kernova, simulator, tenant, api, internal_api, git_server, git_repository
):
    first, repository = start_server(kernova), {"repo_path": str(git_repository)}
    staff, client = first.create_client(internal_api.token), first.create_client(api.token)
    transport = git_server | {"args": ["--repository", str(git_repository)]}
    server = staff.post(build_internal_servers_path(tenant), json={"name": "Git", "transport": transport}).json()
    assert staff.post(f"{build_internal_servers_path(tenant)}/{server['id']}/connect").json()["connected"]
    rules = {"tool_policy": {"allow": ["git_*"]}, "approval": {"require": ["git_commit"]}}
    agent = client.post("/api/v1/agents", json={"name": "committer", **rules}).json()
    commit = repository | {"message": "Add the second note"}
    simulator.script(Call("git_diff_staged", repository), Call("git_commit", commit), "Committed.")
    task = client.post("/api/v1/tasks", json={"goal": "Commit.", "agent": agent["id"], "synthesize": False}).json()
    assert wait_for_task(client, task)["status"] == "waiting_approval"
    assert "+second" in get_tool_results(simulator)[0]
    assert list_server_processes(git_repository)

    first.kill()
    wait_until(lambda: not list_server_processes(git_repository))
    second = start_server(kernova)
    client = second.create_client(api.token)
    [approval] = client.get(f"/api/v1/approvals?status=pending&task={task['id']}").json()["results"]
    assert (approval["tool"], approval["arguments"]) == ("git_commit", commit)
    assert run_git(git_repository, "log", "--format=%s") == "Start the notes\n"

    assert [client.post(f"/api/v1/approvals/{approval['id']}/approve").status_code for _ in range(2)] == [200, 409]
    assert (wait_for_task(client, task)["result"], len(simulator.requests)) == ("Committed.", 3)
    assert run_git(git_repository, "log", "--format=%s") == "Add the second note\nStart the notes\n"

    second.popen.terminate()
    assert (second.popen.wait(30), list_server_processes(git_repository)) == (0, [])
    assert "Traceback" not in second.output


def test_a_write_with_an_unknown_outcome_is_resent_only_after_approval(server, notes, kernova, simulator, api):
    killed = threading.Event()
    notes.call_hooks["add"] = lambda: killed.wait(60)
    simulator.script(Call("notes_add", {"text": "once"}), "Done.")
    first = start_server(kernova, KERNOVA_ALLOW_PRIVATE_HOSTS=notes.host)
    task = first.create_client(api.token).post("/api/v1/tasks", json={"goal": "Note it.", "synthesize": False}).json()
    wait_until(lambda: notes.notes)
    first.kill()
    killed.set()

    client = start_server(kernova, KERNOVA_ALLOW_PRIVATE_HOSTS=notes.host).create_client(api.token)
    assert wait_for_task(client, task)["status"] == "waiting_approval"
    [approval] = client.get("/api/v1/approvals").json()["results"]
    assert (approval["in_doubt"], notes.notes) == (True, ["once"])
    client.post(f"/api/v1/approvals/{approval['id']}/deny", json={"reason": "It is there."})
    assert (wait_for_task(client, task)["status"], notes.notes) == ("completed", ["once"])
    assert "may already have happened" in get_tool_results(simulator)[0]

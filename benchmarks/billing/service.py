"""Kernova's driver: it submits tasks to the service, and runs them as a worker does, on an empty SQLite database.

A job's options are `environ`, the providers' variables, and `efficiency`, the policy's settings. A job without a model
uses the default routing, with synthesis.
"""

import importlib
import multiprocessing
import os
import shutil
import sys
import uuid
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import django
from django.core.management import call_command
from django.db import connections

from benchmarks.billing.dialects import PLUGIN_ID
from benchmarks.peers.job import ConversationFactory, Job, Toolbox, receive_jobs, run_job
from runtime.text.tokens import count_tokens
from runtime.tools.base import Effect, Tool, ToolContext, ToolError
from runtime.tools.plugins import ENTRY_POINT_GROUP

# The plugin's entry point. It is filled in the job's process, before the plugins are loaded.
PLUGIN_TOOLS: list[Tool] = []


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    # These modules need `django.setup()`.
    from agents.execution.claim_loop import run_ready_tasks
    from agents.lifecycle.submission import Submission, submit_task
    from agents.models import Agent
    from kernova_site.wiring import SERVICES
    from routing.policies import save_policy
    from tenants.audit import Actor
    from tenants.models import Tenant

    os.environ.update(job.options["environ"])
    for tool in job.tools:
        effect = Effect.WRITE if tool["name"] in job.write_tools else Effect.READ
        PLUGIN_TOOLS.append(Tool(**tool, run=partial(_call_tool, toolbox, tool["name"]), effect=effect))
    tenant = Tenant.objects.create(slug="benchmark", name="Benchmark", enabled_plugins=[PLUGIN_ID])
    # The allow list gives the agent the same tools as a peer, without Kernova's built-in records.
    agent = Agent.objects.create(
        tenant=tenant, name="benchmark", instructions=job.instructions, tool_policy={"allow": [f"{PLUGIN_ID}.*"]}
    )
    policy = {"loop": {"model": job.model}} if job.model else {}
    save_policy(Actor.from_system("benchmark"), agent, policy | {"efficiency": job.options["efficiency"]})
    has_follow_ups = any(len(messages) > 1 for messages in job.conversations)

    def answer_message(conversation_id: str, message: str) -> str:
        submission = Submission(message, agent, synthesize=not job.model, conversation_id=conversation_id)
        task = submit_task(tenant, submission, source="api")
        run_ready_tasks(SERVICES)
        task.refresh_from_db()
        if task.status != "completed":
            raise RuntimeError(f"The task is {task.status}: {task.error_message}")
        return task.result

    return lambda: partial(answer_message, uuid.uuid4().hex if has_follow_ups else "")


def _call_tool(toolbox: Toolbox, name: str, arguments: dict[str, Any], context: ToolContext) -> str:
    """Raise `ToolError` for a failure, or Kernova would reject the write's retry as a duplicate."""
    text = toolbox.call_tool(name, arguments)
    if text.startswith("Error:"):
        raise ToolError(text)
    return text


def _install_plugin(directory: Path) -> None:
    metadata_directory = directory / "benchmark_tools-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: benchmark-tools\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[{ENTRY_POINT_GROUP}]\n{PLUGIN_ID} = {__name__}:PLUGIN_TOOLS"
    )
    sys.path.append(str(directory))


def main() -> None:
    with TemporaryDirectory() as directory:
        home, empty_home = Path(directory, "home"), Path(directory, "empty")
        os.environ.update(
            KERNOVA_HOME=str(home), KERNOVA_ENV_FILE=os.devnull, DJANGO_SETTINGS_MODULE="kernova_site.settings"
        )
        _install_plugin(Path(directory))
        django.setup()
        call_command("migrate", verbosity=0)
        connections.close_all()
        # Loaded once here, and not again in each job's process.
        for module in ("kernova_site.wiring", "anthropic", "openai"):
            importlib.import_module(module)
        count_tokens("vocabulary")
        home.rename(empty_home)
        for job, connection in receive_jobs():
            # Each job gets a copy of the empty database, and a process whose caches are empty.
            shutil.copytree(empty_home, home)
            child = multiprocessing.get_context("fork").Process(target=run_job, args=(build_driver, job, connection))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(child.exitcode)
            shutil.rmtree(home)


if __name__ == "__main__":
    main()

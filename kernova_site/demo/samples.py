"""Sample tasks that populate the demo's consoles. They run on the simulator; no figure is inserted directly."""

import threading
import time

from django.db import connection, transaction

from agents.lifecycle.submission import Submission, submit_task
from agents.models import Agent, Brand, Task
from agents.models.tasks import TaskStatus
from kernova_site.demo.seed import ACTOR
from routing.policies import save_policy
from runtime.simulator import Fail, Simulator
from tenants import audit
from tenants.models import Tenant

_POLL_INTERVAL_SECONDS = 0.1
# Only the support agent uses this model, so its outage affects neither other samples nor `EXAMPLE_GOAL`.
_FAILING_MODEL = "gpt-5.6-terra"

_AGENTS = {
    "support": (
        "Answer the customer in two or three sentences, from the catalogue and the playbooks.",
        {"loop": {"model": _FAILING_MODEL, "fallbacks": ["claude-sonnet-5"]}},
    ),
    "copywriter": (
        "Write short product copy in the brand's voice. Use only facts from the catalogue.",
        {"loop": {"model": "claude-sonnet-5"}, "synthesis": {"model": "claude-opus-5"}},
    ),
}
_COLD_CACHE_SAMPLES = [
    ("default", "What does the Ridge Tent cost?"),
    ("analyst", "Compare the Down Quilt with the Foam Mat for a first-time camper."),
    ("support", "How heavy is the Pocket Stove?"),
    ("copywriter", "Write two lines about the Valley Pack."),
]
_WARM_CACHE_SAMPLES = [
    ("analyst", "Compare the Ridge Tent with the Storm Tarp for a summer trip."),
    ("support", "Is the Down Quilt warm enough for April?"),
    ("support", "Double-check the price of the Storm Tarp."),
    ("copywriter", "Write two lines about the Camp Mug."),
    ("copywriter", "Write two lines about the Ridge Tent."),
    ("default", "Delete the Head Lamp from the catalogue."),
]
_EDITED_BRAND_SAMPLES = [
    ("copywriter", "Write two lines about the Storm Tarp."),
    ("support", "Can the Valley Pack be repaired?"),
]
_OUTAGE_SAMPLES = [
    ("support", "Is the Dry Sack waterproof?"),
    ("default", "Look up the Camp Mug and change its price to 15.50."),
]


def start_samples(tenant: Tenant, simulator: Simulator) -> threading.Thread:
    """Run the sample groups on a thread, in order, so that each reads the prompts that the previous one cached."""
    _add_agents(tenant)
    thread = threading.Thread(target=_run_samples, args=(tenant, simulator), name="demo-samples", daemon=True)
    thread.start()
    return thread


@transaction.atomic
def _add_agents(tenant: Tenant) -> None:
    for name, (instructions, policy) in _AGENTS.items():
        if not Agent.objects.filter(tenant=tenant, name=name).exists():
            agent = Agent(tenant=tenant, name=name, instructions=instructions)
            agent.tool_policy = {"allow": ["*.get", "*.search"]}
            audit.save_instance(ACTOR, agent)
            save_policy(ACTOR, agent, policy)


def _run_samples(tenant: Tenant, simulator: Simulator) -> None:
    delays = simulator.latency, simulator.chunk_delay
    simulator.latency = simulator.chunk_delay = 0
    try:
        _run_sample_group(tenant, _COLD_CACHE_SAMPLES)
        _run_sample_group(tenant, _WARM_CACHE_SAMPLES)
        brand = Brand.objects.filter(tenant=tenant).earliest("pk")
        brand.writing_guidance += " Mention that a product can be repaired."
        audit.save_instance(ACTOR, brand, ["writing_guidance"])
        _run_sample_group(tenant, _EDITED_BRAND_SAMPLES)
        simulator.script(Fail("overloaded"), model=_FAILING_MODEL)
        _run_sample_group(tenant, _OUTAGE_SAMPLES)
    finally:
        simulator.latency, simulator.chunk_delay = delays
        connection.close()


def _run_sample_group(tenant: Tenant, samples: list[tuple[str, str]]) -> None:
    task_ids = [
        submit_task(tenant, Submission(goal, Agent.objects.get(tenant=tenant, name=agent_name)), source="demo").pk
        for agent_name, goal in samples
    ]
    while Task.objects.filter(pk__in=task_ids, status__in=(TaskStatus.QUEUED, TaskStatus.RUNNING)).exists():
        time.sleep(_POLL_INTERVAL_SECONDS)

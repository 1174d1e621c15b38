import json
import os
import shlex

from django.conf import settings

from kernova_site.demo.isolation import has_provider
from kernova_site.demo.samples import start_samples
from kernova_site.demo.scripted_model import build_demo_reply
from kernova_site.demo.seed import ADMIN_NAME, issue_credentials, seed_tenant
from routing.catalogue import reset_router
from runtime.simulator import Simulator

EXAMPLE_GOAL = "Look up the Trail Kettle and change its price to 42.50."
# Before each reply and after each word, so that a person can see the text stream.
_LATENCY_SECONDS = 0.3
_CHUNK_DELAY_SECONDS = 0.03


def launch_demo(url: str) -> str:
    """Seed the demo, and return the start-up message with its credentials and the server's `url`."""
    is_simulated = not has_provider()
    tenant = seed_tenant()
    if is_simulated:
        settings.KERNOVA_SIMULATED = True
        simulator = Simulator(
            responder=build_demo_reply, latency=_LATENCY_SECONDS, chunk_delay=_CHUNK_DELAY_SECONDS, keep_bodies=False
        ).start()
        os.environ.update(simulator.environ())
        reset_router()
        if not tenant.tasks.exists():
            start_samples(tenant, simulator)
    password, token = issue_credentials(tenant)
    notice = (
        "No provider is set up, so models and costs are simulated.\n"
        f"The demo's data is kept apart. Other `kernova` commands reach it with KERNOVA_HOME={settings.KERNOVA_HOME}"
        if is_simulated
        else "Tasks run on your providers, which bill for them."
    )
    body = shlex.quote(json.dumps({"goal": EXAMPLE_GOAL}))
    headers = f"-H 'Authorization: Bearer {token}' -H 'Content-Type: application/json'"
    return f"""
Kernova is at {url}/admin/
{notice}

  Login:     {ADMIN_NAME}
  Password:  {password}
  API key:   {token}
  API docs:  {url}/api/docs

Run a task:

curl -s '{url}/api/v1/tasks?wait=60' {headers} -d {body}
"""

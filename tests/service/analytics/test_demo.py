from agents.models import Task
from analytics.models import LlmCall
from kernova_site.demo import samples
from kernova_site.demo.scripted_model import build_demo_reply
from kernova_site.demo.seed import seed_tenant
from routing.catalogue import reset_router
from runtime.simulator import Simulator
from tests.service.engine import run_tasks
from tests.waiting import wait_until


def test_the_samples_fill_the_consoles_with_calls_that_the_simulator_billed(
    transactional_db, use_providers, monkeypatch, internal_api
):
    def are_samples_finished():
        run_tasks()
        return Task.objects.filter(status="completed").count() == 13

    with Simulator(responder=build_demo_reply) as simulator:
        for variable, value in simulator.environ().items():
            monkeypatch.setenv(variable, value)
        reset_router()
        thread = samples.start_samples(seed_tenant(), simulator)
        wait_until(are_samples_finished, timeout_seconds=90)
        thread.join()
        assert sum(LlmCall.objects.values_list("cost_usd", flat=True)) == simulator.bill

    report = internal_api.get("/api/v1/internal/cache-efficiency").json()
    rows, totals = report["results"], report["totals"]
    assert (len({row["agent"] for row in rows}), len({row["model"] for row in rows})) == (4, 5)
    assert (totals["failed_attempts"], totals["reused_reads"]) == (1, 1)
    assert totals["hit_rate"] > 0.5
    assert max(row["prefix_versions"] for row in rows) > 1
    assert LlmCall.objects.filter(is_fallback=True).exists()
    assert Task.objects.filter(status="waiting_approval").count() == 1

"""The gateway benchmark's requests are accepted, and its checks fail when a gateway skips work."""

from contextlib import closing

import psutil
import pytest

from analytics.models import LlmCall
from benchmarks.gateway.client import CASES, Client, InvalidRun
from benchmarks.gateway.comparison import report_case
from benchmarks.gateway.ledger import check_ledger, create_gateway_key
from benchmarks.gateway.measurement import Measurement, measure_case
from benchmarks.gateway.servers import Server, get_provider_endpoint
from benchmarks.gateway.workload import ANSWER, WORKLOADS, build_reply
from benchmarks.speed.harness import KERNOVA
from runtime.simulator import BrokenStream, Fail, Say

CASES_BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def gateway(web_server, simulator, use_providers):
    use_providers("anthropic", "openai", "xai")
    simulator.responder = build_reply
    return Server(f"{web_server.url}/v1", create_gateway_key(), psutil.Process())


def test_large_requests_of_each_protocol_are_answered_settled_and_rolled_up(gateway, simulator):
    for name in ("chat-growing-stream", "responses-unseen-json", "messages-growing-stream"):
        case = CASES_BY_NAME[name]
        provider = get_provider_endpoint(simulator.environ(), case.protocol)

        measurement = measure_case(case, {KERNOVA: gateway}, provider, repeat_count=1, batch_size=1)

        # The warm-up batch, the timed batch and the latency sample.
        assert measurement.request_count == 3
        assert LlmCall.objects.filter(model=case.protocol.model, rolled_up=True, diagnosed=True).count() == 3
        assert measurement.cpu_ms[KERNOVA] > 0


def test_a_missing_or_unsettled_ledger_row_invalidates_the_run(gateway):
    case = CASES_BY_NAME["chat-small-json"]
    with closing(Client(case, gateway)) as client:
        client.send_request()

    check_ledger(case.protocol.model, 1)
    with pytest.raises(InvalidRun, match="2 requests left 1 ledger rows"):
        check_ledger(case.protocol.model, 2)
    LlmCall.objects.update(status="reserved")
    with pytest.raises(InvalidRun, match="0 of them settled"):
        check_ledger(case.protocol.model, 1)


@pytest.mark.parametrize(
    ("step", "expected_message"),
    [
        (Say("Another answer."), "returned the text 'Another answer.'"),
        (Fail("rate_limit"), "answered 429"),
        (BrokenStream("close", -1, reply=Say(ANSWER)), "ended without message_stop"),
    ],
)
def test_a_wrong_or_incomplete_reply_invalidates_the_run(simulator, step, expected_message):
    case = CASES_BY_NAME["messages-small-stream"]
    simulator.script(step)

    provider = get_provider_endpoint(simulator.environ(), case.protocol)
    with closing(Client(case, provider)) as client, pytest.raises(InvalidRun, match=expected_message):
        client.send_request()


@pytest.mark.parametrize(("workload", "expected_new_result_count"), [("growing", 1), ("unseen", 13)])
def test_large_prompts_have_about_100_kb_and_the_stated_amount_of_new_text(workload, expected_new_result_count):
    prompts = WORKLOADS[workload]()
    seen_results = {step.result for step in next(prompts).rounds}
    for _ in range(10):
        prompt = next(prompts)
        results = {step.result for step in prompt.rounds}

        assert len(results - seen_results) == expected_new_result_count
        assert 90_000 < len(CASES[0].protocol.build_body(prompt, stream=False)) < 110_000
        seen_results |= results


def test_the_target_counts_the_periodic_jobs_and_applies_to_every_peer(capsys):
    def meets_target(**peer_cpu_ms):
        cpu_ms = {KERNOVA: 3.0} | peer_cpu_ms
        return report_case(CASES[0], Measurement(cpu_ms, cpu_ms, 1.0, request_count=1), database_cpu_ms=2.0)

    assert meets_target(slow=16.0)
    assert not meets_target(slow=16.0, fast=10.0)
    assert "| fast | 10.0 | 0.40, **missed** | 0.60 |" in capsys.readouterr().out

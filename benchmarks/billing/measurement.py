"""Runs one contestant on one workload against the simulator, checks the outcome, and itemises the bill."""

from dataclasses import dataclass, replace
from decimal import Decimal

from benchmarks.billing.contestants import KERNOVA, Contestant, DriverPool, InvalidRun
from benchmarks.billing.workload import MAX_OPENAI_TOOLS, Workload
from benchmarks.peers.job import Job
from runtime.simulator import Conversation, Fail, Simulator
from runtime.simulator.steps import Counts, Step

# Each protocol's provider, and the model that every framework uses on it.
PROTOCOLS = {"Anthropic": ("anthropic", "claude-sonnet-5"), "Responses": ("openai", "gpt-5.6-terra")}
COST_CATEGORIES = {"fresh": "Uncached", "cache_write": "Cache writes", "cache_read": "Cache reads", "output": "Output"}


@dataclass(frozen=True)
class Bill:
    usd: Decimal
    request_count: int
    # By the keys of `COST_CATEGORIES`.
    category_usd: dict[str, Decimal]


class BillExceeded(Exception):
    """The run was stopped because its bill passed `max_usd`."""


def measure_bill(
    simulator: Simulator,
    drivers: DriverPool,
    workload: Workload,
    contestant: Contestant,
    protocol: str | None,
    max_usd: Decimal | None = None,
) -> Bill:
    """Run `workload` from a cold cache and return its bill. Raise `InvalidRun` or `BillExceeded`.

    If `protocol` is None, Kernova runs with every provider, its default routing and synthesis.
    """

    def is_over_limit() -> bool:
        return max_usd is not None and simulator.bill > max_usd

    def build_reply(conversation: Conversation) -> Step:
        return Fail("invalid_request") if is_over_limit() else workload.model(conversation)

    simulator.reset()
    simulator.responder = build_reply
    job, backend = _build_job(simulator, workload, contestant, protocol), workload.create_backend()
    try:
        answers = drivers.run_job(contestant.framework, job, backend)
    except InvalidRun:
        if is_over_limit():
            raise BillExceeded from None
        raise
    for exchange in simulator.requests:
        if exchange.status != 200:
            raise InvalidRun(f"a request failed: {exchange.error}")
        if job.model and exchange.model != job.model:
            raise InvalidRun(f"it used {exchange.model}, not {job.model}")
    for conversation_answers, expected_answers in zip(answers, workload.expected_answers, strict=True):
        for answer, expected in zip(conversation_answers, expected_answers, strict=True):
            if answer.strip() != expected.strip():
                raise InvalidRun(f"it answered {answer!r}, not {expected!r}")
    records, expected_records = backend.get_changed_records(), workload.expected_records
    if wrong_ids := [key for key in records | expected_records if records.get(key) != expected_records.get(key)]:
        raise InvalidRun(f"the final state of these records is wrong: {', '.join(wrong_ids)}")
    return _itemise_bill(simulator)


def _build_job(simulator: Simulator, workload: Workload, contestant: Contestant, protocol: str | None) -> Job:
    tools = workload.tools[:MAX_OPENAI_TOOLS] if protocol == "Responses" else workload.tools
    provider, model = PROTOCOLS[protocol] if protocol else ("", "")
    job = Job(provider, model, "", "", workload.instructions, tools, workload.conversations, workload.write_tools)
    if contestant.framework == KERNOVA:
        environ = simulator.environ(provider) if provider else simulator.environ()
        return replace(job, options={"environ": environ, "efficiency": contestant.options})
    base_url, api_key = simulator.get_base_url(provider), simulator.get_api_key(provider)
    return replace(job, base_url=base_url, api_key=api_key, options=contestant.options)


def _itemise_bill(simulator: Simulator) -> Bill:
    """Split the bill at each model's base rates. Surcharges, such as for a long context, are only in the total."""
    category_usd = dict.fromkeys(COST_CATEGORIES, Decimal(0))
    for exchange in simulator.requests:
        model = simulator.models[exchange.provider, exchange.model]
        for category in COST_CATEGORIES:
            long_write = exchange.usage.long_write if category == "cache_write" else 0
            counts = Counts(**{category: getattr(exchange.usage, category)}, long_write=long_write)
            category_usd[category] += model.compute_cost(counts)
    return Bill(simulator.bill, simulator.get_totals()["requests"], category_usd)

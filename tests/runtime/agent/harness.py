"""A harness that runs one task against the simulator, with stub tools."""

import math

from runtime.agent.journal import MemoryJournal, ToolCallCompleted, dump_entry, load_entry
from runtime.agent.loop import Resources, run_agent
from runtime.agent.outcomes import Interrupted
from runtime.agent.prompt import Assignment
from runtime.budget import MemoryLedger
from runtime.policy import RoutingPolicy
from runtime.tools.approvals import Verdict
from runtime.tools.base import Effect, Tool, ToolContext
from runtime.tools.client import MemoryToolClient
from runtime.tools.executor import Access, ToolExecutor
from runtime.tools.policy import ApprovalRules, PolicyLayer, ToolPolicy

ID_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}, "additionalProperties": False}
DEFAULT_LOOP_MODEL, DEFAULT_SYNTHESIS_MODEL = "grok-4-1-fast-reasoning", "kimi-k3"


class StoredJournal(MemoryJournal):
    """Round-trips each entry through JSON. Beyond `capacity` entries it raises `Interrupted`, to simulate a crash."""

    capacity = math.inf

    def append(self, *entries):
        if len(self.stored_entries) + len(entries) > self.capacity:
            raise Interrupted
        super().append(*(load_entry(dump_entry(entry)) for entry in entries))


class RecordingLedger(MemoryLedger):
    def __init__(self, limit=None):
        super().__init__(limit)
        self.estimates = []

    def reserve(self, estimate):
        reservation = super().reserve(estimate)
        self.estimates.append(estimate)
        return reservation


class TaskHarness:
    """Each `run` builds new resources, as another worker would."""

    def __init__(self, router, goal="What does product 7 cost?", model=None, policy=None, **assignment):
        policy = RoutingPolicy.parse({"loop": {"model": model}} | (policy or {}), router.catalogue)
        self.assignment = Assignment(goal, policy=policy, **{"synthesize": False} | assignment)
        self.router, self.journal, self.ledger = router, StoredJournal(), RecordingLedger()
        self.context = ToolContext("acme", "clerk", "task-1")
        self.access, self.deadline = Access(), math.inf
        self.tool_client = MemoryToolClient()
        self.tools, self.executed_calls, self.approval_requests, self.verdicts = [], [], {}, {}

    def add_tool(self, name, result="ok", effect=Effect.READ, parameters=ID_SCHEMA, description="", **options):
        """`result` is a value to return, an error to raise, or a function of the arguments."""

        def run(arguments, context):
            self.executed_calls.append((name, dict(arguments)))
            if isinstance(result, BaseException):
                raise result
            return result(arguments) if callable(result) else result

        self.tools.append(Tool(name, description or f"Runs {name}.", parameters, run, effect, **options))
        return self

    def add_filler_tools(self, count):
        for number in range(count):
            self.add_tool(f"filler.tool{number:02}", description=f"Runs filler job {number}.")
        return self

    def set_rules(self, allow=None, deny=(), require=(), skip=()):
        layers = (PolicyLayer("agent", ToolPolicy(allow, deny)),)
        self.access = Access(layers, layers, (ApprovalRules(require, skip),))
        return self

    def decide_approvals(self, state, note=""):
        """Give the verdict `state` to every pending approval request."""
        self.verdicts = dict.fromkeys(self.approval_requests, Verdict(state, note)) | self.verdicts
        return self

    def _get_verdict(self, request):
        self.approval_requests.setdefault(request.key, request)
        return self.verdicts.get(request.key, Verdict("pending"))

    def build_resources(self):
        executor = ToolExecutor(self.tools, lambda: self.access, self.context)
        return Resources(
            self.router,
            executor,
            self.journal,
            self.ledger,
            self._get_verdict,
            self.deadline,
            tool_client=self.tool_client,
        )

    def run(self):
        return run_agent(self.assignment, self.build_resources())

    def get_entries(self, entry_type):
        return [entry for entry in self.journal.stored_entries if isinstance(entry, entry_type)]

    @property
    def results(self):
        return self.get_entries(ToolCallCompleted)

    @property
    def statuses(self):
        return [result.status for result in self.results]

    @property
    def warnings(self):
        return [data["code"] for event, data in self.journal.events if event == "warning"]

    @property
    def metrics(self):
        return [estimate.cache_metrics for estimate in self.ledger.estimates]


def get_sent_results(simulator):
    """Return the tool results in the latest request."""
    return [result for turn in simulator.requests[-1].conversation.turns for result in turn.results]


def get_requested_models(simulator):
    return [request.model for request in simulator.requests]


def restrict_providers(router, *providers):
    router.endpoints = {name: router.endpoints[name] for name in providers}
    return router

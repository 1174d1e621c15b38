"""Claims ready tasks into a worker's slots."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from agents.execution.leases import claim_into_slot
from agents.execution.runner import WorkerServices, run_claimed_task
from agents.execution.slots import SlotPool, TaskSlot
from agents.models import Task


@dataclass(frozen=True)
class TaskClaim:
    """A leased task and its slot, which is released when `run` returns, or earlier if the tenant is over its share."""

    task: Task
    slot: TaskSlot
    slot_pool: SlotPool

    def run(self, services: WorkerServices) -> None:
        try:
            run_claimed_task(self.task, services, partial(self.slot_pool.release_if_over_share, self.slot))
        finally:
            self.slot_pool.release(self.slot)


def _claim_next_task(services: WorkerServices, slot_pool: SlotPool) -> TaskClaim | None:
    claimed = None if services.stopping.is_set() else claim_into_slot(slot_pool)
    return TaskClaim(*claimed, slot_pool) if claimed else None


def run_ready_tasks(services: WorkerServices, pool: SlotPool | None = None) -> None:
    """Run ready tasks on the calling thread until none can be claimed. For tests and benchmarks."""
    pool = pool or SlotPool()
    while claim := _claim_next_task(services, pool):
        claim.run(services)


class TaskDispatcher:
    """Claims tasks for one worker process and submits them to its thread pool. Thread-safe."""

    def __init__(self, services: WorkerServices) -> None:
        self._services = services

    def start(self, slot_count: int, submit_claim: Callable[[TaskClaim], None]) -> None:
        """`submit_claim` must have another thread pass the claim to `run_claim`."""
        self._slot_count = slot_count
        self._submit_claim = submit_claim
        self._slot_pool = SlotPool(slot_count)
        # A permit is held from before the claim's first query until its run returns, so it outlasts the tenant's slot.
        self._thread_permits = threading.BoundedSemaphore(slot_count)

    def dispatch_next_task(self) -> bool:
        """Return whether a task was claimed and submitted."""
        if not self._thread_permits.acquire(blocking=False):
            return False
        claim, is_submitted = None, False
        try:
            if claim := _claim_next_task(self._services, self._slot_pool):
                self._submit_claim(claim)
                is_submitted = True
        finally:
            if not is_submitted:
                if claim:
                    self._slot_pool.release(claim.slot)
                self._thread_permits.release()
        return is_submitted

    def dispatch_ready_tasks(self) -> None:
        while self.dispatch_next_task():
            pass

    def run_claim(self, claim: TaskClaim) -> None:
        try:
            claim.run(self._services)
        finally:
            self._thread_permits.release()

    def wait_for_running_claims(self) -> None:
        """Block until every claim has ended. Call it once, after setting `WorkerServices.stopping`."""
        for _ in range(self._slot_count):
            self._thread_permits.acquire()

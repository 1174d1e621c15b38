import threading
from queue import SimpleQueue

from runtime.tools import threads
from runtime.tools.threads import run_in_background


def test_a_job_never_waits_for_blocked_jobs():
    barrier, arrival_indexes = threading.Barrier(50), SimpleQueue()
    for _ in range(50):
        run_in_background(lambda: arrival_indexes.put(barrier.wait(20)))
    assert {arrival_indexes.get(timeout=20) for _ in range(50)} == set(range(50))


def test_threads_are_reused_and_no_job_is_lost_while_idle_threads_exit(monkeypatch):
    def collect_threads(jobs):
        used_threads = SimpleQueue()
        return {
            run_in_background(lambda: used_threads.put(threading.current_thread())) or used_threads.get(timeout=20)
            for _ in jobs
        }

    assert len(collect_threads(range(1_000))) < 200
    monkeypatch.setattr(threads, "_IDLE_TIMEOUT_SECONDS", 0.00001)
    assert len(collect_threads(range(1_000))) > 1

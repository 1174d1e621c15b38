import threading
from datetime import timedelta

import pytest
from celery import Celery
from django.utils import timezone

from agents.models import JobTurn
from kernova_site import periodic, tasks
from kernova_site.celery import app
from kernova_site.periodic import PeriodicTask
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")


def create_task(function, **options):
    """Return a `PeriodicTask` for `function` on a new Celery application, as a separate worker process has."""
    return Celery(set_as_current=False, fixups=[]).task(
        function, base=PeriodicTask, shared=False, lazy=False, **options
    )


def create_daily_task(function):
    return create_task(function, job_key="daily", period=timedelta(days=1))


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(**duration):
        new_time = timezone.now() + timedelta(**duration)
        monkeypatch.setattr(timezone, "now", lambda: new_time)

    return advance


def test_a_daily_job_that_raises_is_retried_in_minutes_and_then_waits_a_day(advance_clock):
    runs = []

    def fail_once():
        runs.append(timezone.now())
        if len(runs) == 1:
            raise RuntimeError("The first run fails.")

    job, run_counts = create_daily_task(fail_once), []
    for minutes in (0, 1, 5, 23 * 60, 61):
        advance_clock(minutes=minutes)
        job()
        run_counts.append(len(runs))
    assert run_counts == [1, 1, 2, 2, 3]


def test_a_daily_job_whose_process_dies_is_run_by_another_worker(advance_clock):
    """Restoring the `JobTurn` row as it was during the run simulates a killed process."""
    stored_turns = []

    def read_turn():
        stored_turns.append(JobTurn.objects.get())

    job = create_daily_task(read_turn)
    job()
    stored_turns[0].save()
    advance_clock(minutes=6)
    job()
    assert len(stored_turns) == 2


def test_a_long_run_renews_its_lease(advance_clock, run_in_background, monkeypatch):
    monkeypatch.setattr(periodic, "_LEASE_RENEWAL_SECONDS", 0.01)
    runs, may_finish = [], threading.Event()

    def wait_for_release():
        runs.append(threading.current_thread())
        may_finish.wait(30)

    first_run = run_in_background(create_daily_task(wait_for_release))
    wait_until(lambda: runs)
    advance_clock(hours=1)
    wait_until(lambda: JobTurn.objects.get().due_at > timezone.now())
    create_daily_task(wait_for_release)()
    may_finish.set()
    first_run.result()
    assert len(runs) == 1
    assert JobTurn.objects.get().due_at > timezone.now() + timedelta(hours=22)


def test_a_periodic_task_occupies_one_thread_however_often_it_is_sent(run_in_background):
    runs, may_finish = [], threading.Event()

    def wait_for_release():
        runs.append(threading.current_thread())
        may_finish.wait(30)

    task = create_task(wait_for_release)
    first_run = run_in_background(task)
    wait_until(lambda: runs)
    task()
    assert len(runs) == 1
    may_finish.set()
    first_run.result()
    task()
    assert len(runs) == 2


def test_the_stored_keys_of_periodic_jobs_are_stable():
    keys = {app.tasks[name].job_key for name in app.conf.beat_schedule}
    assert keys >= {"finish_erasures", "tally_tasks", "prune", "discover_models"}


def test_every_periodic_task_is_scheduled_at_least_twice_per_period():
    periodic_tasks = [task for task in vars(tasks).values() if isinstance(task, PeriodicTask)]
    assert {task.name for task in periodic_tasks} == app.conf.beat_schedule.keys()
    for task in periodic_tasks:
        assert not task.job_key or app.conf.beat_schedule[task.name]["schedule"] * 2 <= task.period.total_seconds()

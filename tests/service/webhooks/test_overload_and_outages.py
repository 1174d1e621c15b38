import threading

from agents.models import Task
from tests.service.tasks.test_outages import inject_disconnect, requires_postgresql
from tests.service.webhooks.helpers import deliver_event, get_status_and_code
from webhooks import views

LARGE_BODY = b"{}".ljust(views.LARGE_BODY_BYTES + 1)


def test_large_bodies_need_a_slot_and_small_ones_do_not(hook, monkeypatch):
    monkeypatch.setattr(views, "_large_body_slots", slots := threading.BoundedSemaphore(1))
    monkeypatch.setattr(views, "LARGE_BODY_SLOT_TIMEOUT_SECONDS", 0)
    with slots:
        assert get_status_and_code(deliver_event(hook, LARGE_BODY)) == (503, "unavailable")
        assert deliver_event(hook, LARGE_BODY[:-1]).status_code == 202
    assert get_status_and_code(deliver_event(hook, LARGE_BODY, secret="wrong")) == (401, "invalid_signature")
    assert [deliver_event(hook, LARGE_BODY).status_code for _ in range(2)] == [202, 202]


@requires_postgresql
def test_a_delivery_during_a_database_outage_gets_a_503_and_can_be_retried(transactional_db, hook):
    with inject_disconnect('INSERT INTO "webhooks_receipt"'):
        assert get_status_and_code(deliver_event(hook, id="one")) == (503, "unavailable")
    assert deliver_event(hook, id="one").json() == {"task_id": str(Task.objects.get().pk), "duplicate": False}

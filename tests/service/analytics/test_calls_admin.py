from datetime import timedelta
from decimal import Decimal

from django.urls import reverse
from django.utils import timezone

from tests.service.analytics.factories import make_call, make_task

CALLS_URL = reverse("admin:analytics_llmcall_changelist")


def test_a_tasks_calls_are_listed_however_old_they_are(admin_client, agent):
    created_at = timezone.now() - timedelta(days=500)
    task = make_task(agent, created_at=created_at)
    call = make_call(task, created_at=created_at)
    make_call(make_task(agent))
    assert admin_client.get(CALLS_URL, {"task": task.pk}).context["calls"] == [call]


def test_unknown_outcomes_and_calls_over_their_reservation_are_flagged_and_can_be_listed(admin_client, agent):
    task = make_task(agent)
    make_call(task)
    unknown = make_call(task, status="failed", reason="timeout", billing="unknown")
    over = make_call(task, reserved_usd=Decimal("0.001"))
    for kind, call, badge, note in [
        ("unknown", unknown, "Unknown outcome</span>", "may have been billed"),
        ("over", over, "Over its reservation</span>", "more than was reserved"),
    ]:
        response = admin_client.get(CALLS_URL, {"only": kind})
        assert response.context["calls"] == [call]
        assert badge in response.text
        assert note in admin_client.get(f"{CALLS_URL}{call.pk}/change/").text


def test_pagination_lists_every_call_once_even_with_equal_timestamps(admin_client, agent):
    task, now = make_task(agent), timezone.now()
    calls = [make_call(task, created_at=now) for _ in range(60)]
    first = admin_client.get(CALLS_URL).context
    second = admin_client.get(CALLS_URL, {"before": first["next_cursor"]}).context
    assert (first["calls"] + second["calls"], second["next_cursor"]) == (calls[::-1], None)


def test_the_ledger_cannot_be_changed(admin_client, agent):
    call = make_call(make_task(agent))
    for path in ("add/", f"{call.pk}/change/", f"{call.pk}/delete/"):
        assert admin_client.post(CALLS_URL + path).status_code == 403
    assert admin_client.post(CALLS_URL, {"action": "delete_selected"}).status_code == 405

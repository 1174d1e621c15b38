"""The playground: a chat with any agent. Each turn is an ordinary task of one conversation."""

import uuid
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import path, reverse
from django.views.decorators.http import require_GET, require_http_methods
from unfold import widgets

from agents.admin import task_page
from agents.admin.pages import render_admin_page
from agents.admin.tasks import get_task_or_404, list_agent_choices, submit_staff_task
from agents.deltas.streams import stream_events_with_deltas
from agents.lifecycle.submission import MAX_GOAL_CHARACTERS, Submission
from agents.models import Agent, Task
from agents.models.users import MAX_USER_CHARACTERS, validate_user
from common.admin.widgets import ManyChoicesSelect
from common.api.errors import build_error_response
from common.errors import ApiError
from runtime.security.redaction import Redactor
from tenants.audit import Actor
from tenants.redaction import build_tenant_redactor

_MAX_TURNS = 50


class ConversationForm(forms.Form):
    """The page's query string. It identifies the conversation, so a reload keeps it."""

    agent = forms.ModelChoiceField(
        Agent.objects.select_related("tenant"), label="Organisation and agent", widget=ManyChoicesSelect
    )
    user = forms.CharField(
        label="End user (optional)",
        required=False,
        strip=False,
        max_length=MAX_USER_CHARACTERS,
        validators=[validate_user],
        widget=widgets.UnfoldAdminTextInputWidget,
    )
    conversation = forms.UUIDField(required=False, widget=forms.HiddenInput)


class MessageForm(forms.Form):
    message = forms.CharField(max_length=MAX_GOAL_CHARACTERS)
    submission_token = forms.UUIDField(initial=uuid.uuid4, required=False, widget=forms.HiddenInput)


@require_http_methods(["GET", "POST"])
def render_playground(request: HttpRequest) -> HttpResponse:
    form, context = ConversationForm(request.GET or None), dict[str, Any]()
    form.fields["agent"].widget.choices = list_agent_choices()
    if form.is_valid():
        agent, user, conversation = (form.cleaned_data[name] for name in ("agent", "user", "conversation"))
        if conversation is None:
            return redirect(_build_page_url(agent.pk, user, str(uuid.uuid4())))
        if request.method == "POST":
            return _send_message(request, agent, user, str(conversation))
        context = {"agent": agent, "message_form": MessageForm()} | _load_turns(agent, str(conversation))
    return render_admin_page(request, "playground/page.html", "Playground", None, form=form, **context)


@require_GET
def render_turn(request: HttpRequest, task_id: uuid.UUID) -> HttpResponse:
    """Respond with 204 if the turn still has the `digest` that the page shows."""
    task = get_task_or_404(task_id)
    turn = _build_turn(task, build_tenant_redactor(task.tenant_id))
    if turn["digest"] == request.GET.get("digest"):
        return HttpResponse(status=204)
    return render(request, "playground/turn.html", {"turn": turn})


@require_GET
def stream_turn_events(request: HttpRequest, task_id: uuid.UUID) -> HttpResponseBase:
    try:
        return stream_events_with_deltas(get_task_or_404(task_id), request.headers.get("Last-Event-ID") or "0")
    except ApiError as error:
        return build_error_response(error)


def _send_message(request: HttpRequest, agent: Agent, user: str, conversation_id: str) -> HttpResponse:
    form, new_turn = MessageForm(request.POST), None
    if form.is_valid():
        submission = Submission(form.cleaned_data["message"], agent, conversation_id=conversation_id, user=user)
        token = form.cleaned_data["submission_token"]
        try:
            task = submit_staff_task(Actor.from_request(request), agent.tenant, submission, token)
        except ApiError as error:
            form.add_error("message", error.message)
        else:
            form, new_turn = MessageForm(), _build_turn(task, build_tenant_redactor(task.tenant_id))
    return render(request, "playground/composer.html", {"agent": agent, "message_form": form, "new_turn": new_turn})


def _load_turns(agent: Agent, conversation_id: str) -> dict[str, Any]:
    tasks = Task.objects.filter(tenant=agent.tenant_id, conversation_id=conversation_id, parent=None)
    latest_tasks = list(tasks.defer("context").order_by("-created_at")[: _MAX_TURNS + 1])
    redactor = build_tenant_redactor(agent.tenant_id)
    return {
        "turns": [_build_turn(task, redactor) for task in reversed(latest_tasks[:_MAX_TURNS])],
        "has_earlier_turns": len(latest_tasks) > _MAX_TURNS,
    }


def _build_turn(task: Task, redactor: Redactor) -> dict[str, Any]:
    page_url = _build_page_url(task.agent_id, task.user, task.conversation_id)
    return task_page.build_turn_context(task, redactor) | {"page_url": page_url}


def _build_page_url(agent_id: uuid.UUID, user: str, conversation_id: str) -> str:
    return reverse("playground", query={"agent": str(agent_id), "user": user, "conversation": conversation_id})


urlpatterns = [
    path("", admin.site.admin_view(render_playground), name="playground"),
    path("<uuid:task_id>/", admin.site.admin_view(render_turn), name="playground_turn"),
    path("<uuid:task_id>/events/", admin.site.admin_view(stream_turn_events), name="playground_events"),
]

"""The task list, a task's live page, and the form that starts one."""

import uuid
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import BadRequest, ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import URLPattern, path
from django.views.decorators.http import require_GET, require_POST
from unfold import widgets
from unfold.contrib.filters.admin import TextFilter
from unfold.contrib.filters.forms import SearchForm

from agents.admin import task_page
from agents.admin.pages import redirect_to_next_url, render_admin_page
from agents.execution.retries import retry_task
from agents.lifecycle import streams, transitions
from agents.lifecycle.submission import MAX_GOAL_CHARACTERS, MAX_TIMEOUT_SECONDS, Submission, submit_task
from agents.models import Agent, Task
from agents.models.tasks import TaskPriority
from agents.models.users import build_user_filter
from common.admin.large_tables import CappedChangeList, LargeTableAdmin
from common.admin.widgets import ManyChoicesSelect
from common.errors import ApiError
from common.forms import LengthLimitedForm
from runtime.catalogue.pricing import format_usd
from runtime.policy import MAX_BUDGET_CENTS
from tenants import audit
from tenants.audit import Actor
from tenants.models import Tenant

TASK_PAGE_URL_NAME = "admin:agents_task_change"


class StartTaskForm(forms.Form):
    agent = forms.ModelChoiceField(Agent.objects.select_related("tenant"), widget=ManyChoicesSelect)
    goal = forms.CharField(max_length=MAX_GOAL_CHARACTERS, widget=widgets.UnfoldAdminTextareaWidget({"rows": 6}))
    priority = forms.TypedChoiceField(
        choices=TaskPriority.choices, coerce=int, initial=TaskPriority.MEDIUM, widget=widgets.UnfoldAdminSelectWidget
    )
    max_cost_cents = forms.IntegerField(
        label="Budget in cents",
        help_text="Can only lower the agent's own.",
        required=False,
        min_value=1,
        max_value=MAX_BUDGET_CENTS,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
    )
    timeout_seconds = forms.IntegerField(
        label="Timeout in seconds",
        required=False,
        min_value=1,
        max_value=MAX_TIMEOUT_SECONDS,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
    )
    conversation_id = forms.CharField(
        label="Conversation",
        help_text="Tasks that share a name share their history.",
        required=False,
        max_length=200,
        widget=widgets.UnfoldAdminTextInputWidget,
    )
    submission_token = forms.UUIDField(initial=uuid.uuid4, required=False, widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["agent"].widget.choices = list_agent_choices()

    def submit_task(self, actor: Actor) -> Task:
        fields = dict(self.cleaned_data)
        token, submission = fields.pop("submission_token"), Submission(**fields)
        return submit_staff_task(actor, fields["agent"].tenant, submission, token)


class RetryForm(forms.Form):
    max_cost_cents = StartTaskForm.base_fields["max_cost_cents"]
    timeout_seconds = StartTaskForm.base_fields["timeout_seconds"]


def list_agent_choices() -> list[tuple[uuid.UUID | str, str]]:
    agents = Agent.objects.order_by("tenant__name", "tenant", "name").values_list("tenant__name", "pk", "name")
    return [("", "Choose an agent"), *((pk, f"{tenant}: {name}") for tenant, pk, name in agents)]


@transaction.atomic
def submit_staff_task(actor: Actor, tenant: Tenant, submission: Submission, token: uuid.UUID | None) -> Task:
    """Submit and audit a task. A form that is posted twice with the same `token` starts only one."""
    idempotency_key = f"admin:{token}:{submission.digest}" if token else ""
    task = submit_task(tenant, submission, source="admin", idempotency_key=idempotency_key)
    audit.record_change(actor, "started", task)
    return task


class UserFilterForm(LengthLimitedForm, SearchForm):
    pass


class UserFilter(TextFilter):
    title = parameter_name = "user"
    form_class = UserFilterForm

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (user := self.value()):
            return queryset
        # The index on the user begins with the tenant.
        return queryset.filter(build_user_filter(user), tenant__in=Tenant.objects.values("pk"))


class _TaskChangeList(CappedChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        task_page.add_goal_previews(self.result_list)


@admin.register(Task)
class TaskAdmin(LargeTableAdmin):
    list_display = ("show_goal", "show_status", "tenant", "agent", "show_cost", "show_tree_cost", "created_at")
    list_filter = (UserFilter, "status", "tenant")
    list_filter_submit = True
    # Prefetched instead, because with a join the planner may not use the index on `created_at`.
    list_select_related = ()
    ordering = ("-created_at",)
    search_fields = ("id",)
    search_help_text = "A task's full id"
    actions = None

    class Media:
        css = {"all": ["kernova/tasks.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return True

    def get_queryset(self, request: HttpRequest) -> QuerySet[Task]:
        return Task.objects.defer("result", "context").prefetch_related("tenant", "agent")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return _TaskChangeList

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        try:
            return queryset.filter(pk=search_term.strip()) if search_term else queryset, False
        except ValidationError:
            return queryset.none(), False

    @admin.display(description="goal")
    def show_goal(self, task: Any) -> str:
        return f"↳ {task.goal_preview}" if task.parent_id else str(task.goal_preview)

    @admin.display(description="status")
    def show_status(self, task: Task) -> str:
        return render_to_string("tasks/status.html", {"task": task})

    @admin.display(description="cost")
    def show_cost(self, task: Task) -> str:
        return f"${format_usd(task.cost_usd)}"

    @admin.display(description="with sub-agents")
    def show_tree_cost(self, task: Task) -> str:
        return f"${format_usd(task.tree_cost_usd)}"

    def get_urls(self) -> list[URLPattern]:
        views = {
            "live": require_GET(self.poll_view),
            "export": require_GET(self.export_view),
            "cancel": require_POST(self.cancel_view),
            "retry": require_POST(self.retry_view),
        }
        custom_urls = [
            path(f"<uuid:object_id>/{name}/", self.admin_site.admin_view(view), name=f"agents_task_{name}")
            for name, view in views.items()
        ]
        return [*custom_urls, *super().get_urls()]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        form = StartTaskForm(
            request.POST if request.method == "POST" else None, initial={"agent": request.GET.get("agent")}
        )
        if form.is_valid():
            try:
                return redirect(TASK_PAGE_URL_NAME, form.submit_task(Actor.from_request(request)).pk)
            except ApiError as error:
                form.add_error(None, error.message)
        return render_admin_page(request, "tasks/start.html", "Start a task", Task, form=form)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        task = get_task_or_404(object_id)
        return render_admin_page(
            request, "tasks/task.html", str(task), Task, original=task, **task_page.build_page_updates(task)
        )

    def poll_view(self, request: HttpRequest, object_id: uuid.UUID) -> HttpResponse:
        cursor = task_page.PollCursorForm(request.GET)
        if not cursor.is_valid():
            raise BadRequest("The query string has no valid poll cursor.")
        updates = task_page.build_page_updates(get_task_or_404(object_id), **cursor.cleaned_data)
        return render(request, "tasks/updates.html", updates) if updates else HttpResponse(status=204)

    def export_view(self, request: HttpRequest, object_id: uuid.UUID) -> HttpResponseBase:
        return streams.export_trajectory(get_task_or_404(object_id), for_staff=True)

    def cancel_view(self, request: HttpRequest, object_id: uuid.UUID) -> HttpResponse:
        actor, task = Actor.from_request(request), get_task_or_404(object_id)
        try:
            with transaction.atomic():
                audit.record_change(actor, "cancelled", transitions.cancel_task(actor, task))
        except ApiError as error:
            messages.error(request, error.message)
        return redirect_to_next_url(request, TASK_PAGE_URL_NAME, task.pk)

    def retry_view(self, request: HttpRequest, object_id: uuid.UUID) -> HttpResponse:
        task, form = get_task_or_404(object_id), RetryForm(request.POST)
        if form.is_valid():
            try:
                with transaction.atomic():
                    retry = retry_task(task, form.cleaned_data)
                    audit.record_change(Actor.from_request(request), "retried", task, after={"retry": str(retry.pk)})
                return redirect(TASK_PAGE_URL_NAME, retry.pk)
            except ApiError as error:
                messages.error(request, error.message)
        for field in form:
            for message in field.errors:
                messages.error(request, f"{field.label}: {message}")
        return redirect(TASK_PAGE_URL_NAME, task.pk)


def get_task_or_404(task_id: uuid.UUID | str) -> Task:
    try:
        return Task.objects.select_related("tenant", "agent").defer("context").get(pk=task_id)
    except Task.DoesNotExist, ValidationError:
        raise Http404("No task has this id.") from None

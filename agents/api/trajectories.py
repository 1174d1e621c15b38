from typing import Any

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from rest_framework import mixins, serializers

from agents.api.task_serializers import GoalField
from agents.api.tasks import TaskQuery, filter_tasks
from agents.lifecycle.access import build_task_filter
from agents.models import Task, TraceEvent
from common.api.serializers import StrictModelSerializer
from tenants.api.views import TenantViewSet
from tenants.models import KeyScope


class TrajectorySerializer(StrictModelSerializer):
    id = serializers.UUIDField(help_text="The task's id.")
    goal = GoalField(max_characters=500)
    duration_ms = serializers.IntegerField(allow_null=True, help_text="From submission to the end; null until then.")
    event_count = serializers.IntegerField()

    class Meta:
        model = Task
        fields = ["id", "goal", "status", "agent", "parent", "duration_ms", "event_count", "simulated", "created_at"]
        read_only_fields = fields


class TrajectoryViewSet(mixins.ListModelMixin, TenantViewSet):
    """One trajectory for each task, newest first. `/tasks/{id}/trajectory` exports it."""

    queryset = Task.objects.defer("result", "context")
    serializer_class = TrajectorySerializer
    scopes = (KeyScope.SUBMIT,)
    query_serializers = {"list": TaskQuery}

    def build_access_filter(self) -> Q:
        return build_task_filter(self.key)

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        counts = TraceEvent.objects.filter(task=OuterRef("pk")).values("task").annotate(count=Count("id"))
        return filter_tasks(queryset, self.query).annotate(event_count=Coalesce(Subquery(counts.values("count")), 0))

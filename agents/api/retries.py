from rest_framework import serializers

from agents.lifecycle.submission import MAX_TIMEOUT_SECONDS
from common.api.serializers import StrictSerializer
from runtime.policy import MAX_BUDGET_CENTS

_HELP_TEXT = "The failed task's own, when left out. Null selects the default."


class RetrySerializer(StrictSerializer):
    max_cost_cents = serializers.IntegerField(
        required=False, allow_null=True, min_value=1, max_value=MAX_BUDGET_CENTS, help_text=_HELP_TEXT
    )
    timeout_seconds = serializers.IntegerField(
        required=False, allow_null=True, min_value=1, max_value=MAX_TIMEOUT_SECONDS, help_text=_HELP_TEXT
    )

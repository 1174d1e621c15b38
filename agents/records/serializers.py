"""Record serializers, shared by the API, the tools and the import, which validates each field separately."""

from decimal import Decimal
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from agents.models.records import Brand, Memory, Playbook, Product, Record, ScopeType, Segment, Strategy, format_price
from common.api.serializers import StrictModelSerializer


def _list_field_names(model: type[Record], *computed_fields: str) -> list[str]:
    return ["id", *model.get_editable_fields(), *computed_fields, "created_at", "updated_at"]


@extend_schema_field({"type": "string", "format": "decimal", "example": "19.99"})
class PriceField(serializers.DecimalField):
    def to_representation(self, value: Any) -> str:
        return format_price(value)


class BrandSerializer(StrictModelSerializer):
    class Meta:
        model = Brand
        fields = _list_field_names(Brand)


class ProductSerializer(StrictModelSerializer):
    price = PriceField(max_digits=15, decimal_places=4, min_value=Decimal(0), required=False, allow_null=True)

    class Meta:
        model = Product
        fields = _list_field_names(Product)


class SegmentSerializer(StrictModelSerializer):
    class Meta:
        model = Segment
        fields = _list_field_names(Segment)


class PlaybookSerializer(StrictModelSerializer):
    class Meta:
        model = Playbook
        fields = _list_field_names(Playbook)


class StrategySerializer(StrictModelSerializer):
    class Meta:
        model = Strategy
        fields = _list_field_names(Strategy, "stale")


class MemorySerializer(StrictModelSerializer):
    scope = serializers.ChoiceField(ScopeType.choices, read_only=True)
    conversation_id = serializers.SerializerMethodField(help_text="The only conversation whose tasks can read it.")
    user = serializers.SerializerMethodField(help_text="The only end user whose tasks can read it.")

    class Meta:
        model = Memory
        fields = _list_field_names(Memory, "scope", "conversation_id", "user")

    def get_conversation_id(self, memory: Memory) -> str | None:
        return memory.conversation_id or None

    def get_user(self, memory: Memory) -> str | None:
        return memory.user or None


SERIALIZERS: dict[type[Record], type[StrictModelSerializer]] = {
    Brand: BrandSerializer,
    Product: ProductSerializer,
    Segment: SegmentSerializer,
    Playbook: PlaybookSerializer,
    Strategy: StrategySerializer,
    Memory: MemorySerializer,
}

"""The tools with which agents read and change business records. Every word of a schema is billed on every call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any
from uuid import UUID

from django.db import models

from agents.models.records import RECORD_MODELS, Brand, Memory, Product, Record, Segment
from agents.models.tasks import Task
from agents.records.memory_scope import MemoryScope
from agents.records.search import ALL_RECORDS, search_records
from agents.records.serializers import SERIALIZERS
from common.api.errors import build_validation_error
from common.errors import ApiError
from runtime.text.strings import clean_json, dump_compact_json, truncate_text
from runtime.tools.base import Effect, Tool, ToolContext, ToolError
from runtime.tools.schema import build_object_schema
from tenants import audit
from tenants.audit import Actor

DEFAULT_RESULT_COUNT = 5
MAX_RESULTS = 50
PREVIEW_CHARACTERS = 300
_CACHEABLE_MODELS = (Brand, Product, Segment)
_HIDDEN_FIELDS = ("created_at", "updated_at", "conversation_id", "user")
_ID_PROPERTY = {"id": {"type": "integer"}}

Arguments = dict[str, Any]


def _build_property_schema(field: Any) -> dict[str, Any]:
    match field:
        case models.JSONField():
            return {"type": "object"}
        case models.DecimalField():
            return {"type": "number"}
        case models.DateField():
            return {"type": "string", "description": "YYYY-MM-DD"}
    return {"type": "string", **({"enum": [value for value, _ in field.choices]} if field.choices else {})}


def _truncate_value(value: Any) -> Any:
    text = dump_compact_json(value) if isinstance(value, dict) else value
    return (
        truncate_text(text, PREVIEW_CHARACTERS) if isinstance(text, str) and len(text) > PREVIEW_CHARACTERS else value
    )


@dataclass(frozen=True)
class _RecordTools:
    """Builds the tools of `model`. Each tool's name ends with the name of the method that implements it."""

    model: type[Record]

    def __iter__(self) -> Iterator[Tool]:
        kind, options = self.model.kind, self.model._meta
        field_names = ("name", "description", *self.model.extra_fields)
        fields = {name: _build_property_schema(options.get_field(name)) for name in field_names}
        search_properties = {"query": {"type": "string"}, "limit": {"type": "integer"}}
        id_schema = build_object_schema(_ID_PROPERTY, "id")
        yield self._build_tool(self.get, f"Get a {kind} in full.", id_schema, Effect.READ)
        yield self._build_tool(
            self.search,
            f"Search {options.verbose_name_plural}; no query lists the newest.",
            build_object_schema(search_properties),
            Effect.READ,
        )
        yield self._build_tool(self.create, f"Create a {kind}.", build_object_schema(fields, "name"), Effect.WRITE)
        yield self._build_tool(
            self.update,
            f"Replace given fields of a {kind}.",
            build_object_schema(_ID_PROPERTY | fields, "id"),
            Effect.WRITE,
        )
        yield self._build_tool(self.archive, f"Archive a {kind}.", id_schema, Effect.WRITE)
        yield self._build_tool(self.delete, f"Permanently delete a {kind}.", id_schema, Effect.DESTRUCTIVE)

    def _build_tool(
        self, action: Callable[[Arguments, ToolContext], Any], description: str, schema: dict[str, Any], effect: Effect
    ) -> Tool:
        def run(arguments: Arguments, context: ToolContext) -> Any:
            # Silently ignoring an unknown key would let the model report a change that never happened.
            if effect is not Effect.READ and (unknown := sorted(arguments.keys() - schema["properties"].keys())):
                raise ToolError(
                    f"Unknown field {', '.join(unknown)}. The fields are {', '.join(schema['properties'])}."
                )
            try:
                return action(clean_json(arguments), context)
            except ApiError as error:
                raise ToolError(str(error)) from None

        reusable = effect is Effect.READ and self.model in _CACHEABLE_MODELS
        name = f"{self.model.kind}.{action.__name__}"
        changes_instructions = effect is not Effect.READ and self.model.is_instruction
        return Tool(
            name,
            description,
            schema,
            run,
            effect,
            local=True,
            reusable=reusable,
            changes_instructions=changes_instructions,
            changes_shared_data=effect is not Effect.READ and self.model is not Memory,
        )

    def get(self, arguments: Arguments, context: ToolContext) -> dict[str, Any]:
        return self._serialise_records([self._get_record(arguments, context)])[0]

    def search(self, arguments: Arguments, context: ToolContext) -> list[dict[str, Any]]:
        limit = min(max(int(arguments.get("limit") or DEFAULT_RESULT_COUNT), 1), MAX_RESULTS)
        query, partitions = arguments.get("query") or "", self._build_partitions(context)
        records = search_records(self.model, context.tenant_id, query, limit, context.embedder, partitions)
        return [
            {name: _truncate_value(value) for name, value in fields.items()}
            for fields in self._serialise_records(records)
        ]

    def create(self, arguments: Arguments, context: ToolContext) -> dict[str, Any]:
        fields = self._validate_fields(arguments, partial=False) | self._get_scope_fields(context)
        record = self.model(tenant_id=context.tenant_id, **fields)
        audit.save_instance(self._build_actor("create", context), record)
        return {"status": "created", "id": record.pk}

    def update(self, arguments: Arguments, context: ToolContext) -> dict[str, Any]:
        record = self._get_writable_record(arguments, context)
        changes = self._validate_fields(
            {name: value for name, value in arguments.items() if name != "id"}, partial=True
        )
        if not changes:
            raise ToolError("Give at least one field to change.")
        audit.update_instance(self._build_actor("update", context), record, changes | self._get_scope_fields(context))
        return {"status": "updated", "id": record.pk}

    def archive(self, arguments: Arguments, context: ToolContext) -> dict[str, Any]:
        record = self._get_writable_record(arguments, context)
        audit.update_instance(self._build_actor("archive", context), record, {"archived": True}, action="archived")
        return {"status": "archived", "id": record.pk}

    def delete(self, arguments: Arguments, context: ToolContext) -> dict[str, Any]:
        record = self._get_writable_record(arguments, context)
        result = {"status": "deleted", "id": record.pk}
        audit.delete_instance(self._build_actor("delete", context), record)
        return result

    def _build_actor(self, action: str, context: ToolContext) -> Actor:
        return Actor.from_tool(f"{self.model.kind}.{action}", context.task_id)

    def _get_record(self, arguments: Arguments, context: ToolContext) -> Record:
        readable = self.model.objects.filter(reduce(or_, self._build_partitions(context)), tenant=context.tenant_id)
        record: Record | None = readable.filter(pk=arguments["id"]).first()
        if record is None:
            raise ToolError(f"No {self.model.kind} has id {arguments['id']}.")
        return record

    def _get_writable_record(self, arguments: Arguments, context: ToolContext) -> Record:
        return self._get_record(arguments, context)

    def _build_partitions(self, context: ToolContext) -> Sequence[models.Q]:
        return ALL_RECORDS

    def _get_scope_fields(self, context: ToolContext) -> dict[str, Any]:
        return {}

    def _validate_fields(self, data: Arguments, *, partial: bool) -> dict[str, Any]:
        serializer = SERIALIZERS[self.model](data=data, partial=partial)
        if not serializer.is_valid():
            raise build_validation_error(serializer.errors)
        return dict(serializer.validated_data)

    def _serialise_records(self, records: list[Record]) -> list[dict[str, Any]]:
        """Serialise `records` without timestamps or empty fields, and with `price` as a number, as `update` needs."""
        return [
            {
                name: float(value) if name == "price" else value
                for name, value in fields.items()
                if value and name not in _HIDDEN_FIELDS and (name != "currency" or fields["price"])
            }
            for fields in SERIALIZERS[self.model](records, many=True).data
        ]


class _MemoryTools(_RecordTools):
    def _get_writable_record(self, arguments: Arguments, context: ToolContext) -> Record:
        memory = self._get_record(arguments, context)
        assert isinstance(memory, Memory)
        if not _load_memory_scope(context).can_change(memory):
            raise ToolError(
                f"Memory {memory.pk} is shared by the whole organisation, so this task cannot change it. "
                "Create a new memory instead."
            )
        return memory

    def _build_partitions(self, context: ToolContext) -> Sequence[models.Q]:
        return _load_memory_scope(context).build_partitions()

    def _get_scope_fields(self, context: ToolContext) -> dict[str, Any]:
        return _load_memory_scope(context).get_field_values()


def _load_memory_scope(context: ToolContext) -> MemoryScope:
    try:
        task_id = UUID(context.task_id)
    except ValueError:
        # The caller is not a stored task, so it has no conversation.
        return MemoryScope()
    task = Task.objects.only("root", "ancestors", "source", "conversation_id").get(pk=task_id)
    # An erasure removes the user from the row, which must not widen the scope of a call that is still running.
    task.user = context.user
    return MemoryScope.from_task(task)


RECORD_TOOLS: tuple[Tool, ...] = tuple(
    tool for model in RECORD_MODELS for tool in (_MemoryTools if model is Memory else _RecordTools)(model)
)

"""Loads the business records that go into a task's prompt."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from django.db.models import Func, IntegerField, QuerySet
from django.db.models.functions import Left

from agents import round_sql
from agents.models import Brand, Memory, Playbook, Product, Strategy, Task
from agents.models.records import Record, StrategyStatus, format_price
from agents.records.memory_scope import MemoryScope
from agents.records.search import search_records
from common.sql import fetch_rows
from runtime.agent.business import LAYER_TOKENS, BusinessData, RecordTexts
from runtime.text.strings import truncate_text
from runtime.tools.executor import ToolExecutor

# These limits exceed what fits in a prompt layer.
_MAX_DOCUMENTS = 40
_MAX_BYTES = 16 * LAYER_TOKENS
_MAX_PRODUCTS = 500
_MAX_PRODUCT_CHARACTERS = 160
_MAX_RECALLED_MEMORIES = 5
_MAX_MEMORY_CHARACTERS = 600


def _filter_unarchived(model: type[Record], tenant_id: Any) -> QuerySet[Any]:
    return model.objects.filter(tenant=tenant_id, archived=False).order_by("id")


class _ByteLength(Func):
    """The size of a text column in bytes, which PostgreSQL computes without reading the value."""

    function = "OCTET_LENGTH"
    output_field = IntegerField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra_context: Any) -> Any:
        return self.as_sql(compiler, connection, template="LENGTH(CAST(%(expressions)s AS BLOB))")


def _load_documents(rows: QuerySet[Any], body_field: str) -> list[Any]:
    """Load `rows` in order, up to and including the one at which their total size exceeds `_MAX_BYTES`."""
    sizes = rows.values_list("pk", _ByteLength("description") + _ByteLength(body_field))[: _MAX_DOCUMENTS + 1]
    ids, byte_count = [], 0
    for record_id, size in sizes:
        if byte_count <= _MAX_BYTES:
            ids.append(record_id)
        byte_count += size
    return list(rows.filter(pk__in=ids)) if ids else []


def _load_published_strategies(tenant_id: Any) -> list[Any]:
    return _load_documents(_filter_unarchived(Strategy, tenant_id).filter(status=StrategyStatus.PUBLISHED), "content")


def _query_products(tenant_id: Any) -> QuerySet[Any, Any]:
    description_prefix = Left("description", _MAX_PRODUCT_CHARACTERS + 1)
    return _filter_unarchived(Product, tenant_id).values_list(
        "id", "name", "sku", "price", "currency", description_prefix
    )[: _MAX_PRODUCTS + 1]


def read_record_kinds(tenant_id: Any) -> set[str]:
    """Return the kinds of record that the tenant has ever written, so that the other tables need no query."""
    return {kind for (kind,) in fetch_rows(round_sql.select_record_kinds(tenant_id))}


def load_business_data(tenant_id: Any, kinds: Container[str]) -> BusinessData:
    """Load the records of `kinds`. Each query reads one row beyond its limit, to determine `has_more`."""
    brands = _load_documents(_filter_unarchived(Brand, tenant_id), "writing_guidance") if Brand.kind in kinds else []
    playbooks = _load_documents(_filter_unarchived(Playbook, tenant_id), "content") if Playbook.kind in kinds else []
    strategies = _load_published_strategies(tenant_id) if Strategy.kind in kinds else []
    products = list(_query_products(tenant_id)) if Product.kind in kinds else []
    return BusinessData(
        brands=_format_records(brands, _MAX_DOCUMENTS, _format_brand),
        playbooks=_format_records(
            playbooks, _MAX_DOCUMENTS, lambda playbook: _format_document(playbook, playbook.content)
        ),
        strategies=_format_records(strategies, _MAX_DOCUMENTS, _format_strategy),
        products=_format_records(products, _MAX_PRODUCTS, _format_product),
    )


def recall_memories(task: Task, executor: ToolExecutor) -> tuple[str, ...]:
    """Return the memories that match `task.goal`, or none unless `memory.search` is allowed without approval."""
    decision = executor.check_access(executor.find_tool("memory.search"))
    if not decision.allowed or decision.needs_approval or not _filter_unarchived(Memory, task.tenant_id).exists():
        return ()
    partitions = MemoryScope.from_task(task).build_partitions()
    memories = search_records(
        Memory, task.tenant_id, task.goal, _MAX_RECALLED_MEMORIES, executor.context.embedder, partitions
    )
    return tuple(
        truncate_text(f"- {memory.name} (memory {memory.pk}): {memory.description}", _MAX_MEMORY_CHARACTERS)
        for memory in memories
    )


def _format_records(records: list[Any], max_count: int, format_record: Callable[[Any], str]) -> RecordTexts:
    entries = tuple(map(format_record, records[:max_count]))
    return RecordTexts(
        entries, has_more=len(records) > max_count or sum(len(entry.encode()) for entry in entries) > _MAX_BYTES
    )


def _format_document(record: Record, *parts: str) -> str:
    return _join_non_empty("\n", [f"### {record.name} ({record.kind} {record.pk})", record.description, *parts])


def _format_brand(brand: Brand) -> str:
    return _format_document(brand, brand.voice and f"Voice: {brand.voice}", brand.writing_guidance)


def _format_strategy(strategy: Strategy) -> str:
    stale_notice = (
        f"STALE: its review was due on {strategy.review_by}. Treat it with caution." if strategy.stale else ""
    )
    return _format_document(strategy, stale_notice, strategy.content)


def _format_product(row: tuple[Any, ...]) -> str:
    pk, name, sku, price, currency, description = row
    price_text = "" if price is None else f"{format_price(price)} {currency}"
    return " ".join(
        _join_non_empty(
            " | ", [f"id {pk}", name, sku, price_text, truncate_text(description, _MAX_PRODUCT_CHARACTERS)]
        ).split()
    )


def _join_non_empty(separator: str, parts: Iterable[str]) -> str:
    return separator.join(filter(None, parts))

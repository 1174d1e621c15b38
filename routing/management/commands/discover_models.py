from dataclasses import asdict
from typing import Any

from routing.access_check import require_providers
from routing.catalogue import get_router
from routing.discovery import discover_models
from routing.management.base import ReportCommand


class Command(ReportCommand):
    help = "Read each provider's model list, and add new models at their family's prices. Nothing is billed."

    def run(self, **options: Any) -> dict[str, Any]:
        require_providers(get_router())
        results = discover_models()
        return {"ok": not any(result.error for result in results), "providers": [asdict(result) for result in results]}

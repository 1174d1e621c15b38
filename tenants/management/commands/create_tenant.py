from argparse import ArgumentParser
from typing import Any

from common.commands import JsonCommand
from tenants.accounts import create_tenant
from tenants.audit import Actor


class Command(JsonCommand):
    help = "Create an organisation and print its id and an API key with every scope."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("slug", help="a short name of letters, digits, - and _")
        parser.add_argument("--name", default="", help="the name to display (default: the slug)")

    def run(self, **options: Any) -> dict[str, Any]:
        tenant, token = create_tenant(Actor.from_system("create_tenant"), options["slug"], options["name"])
        return {"tenant_id": str(tenant.pk), "slug": tenant.slug, "api_key": token}

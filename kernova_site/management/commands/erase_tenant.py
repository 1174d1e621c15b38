from argparse import ArgumentParser
from typing import Any

from common.commands import JsonCommand
from common.errors import NotFound
from kernova_site.operations.erasure import erase_tenant
from tenants.accounts import start_erasure
from tenants.audit import Actor
from tenants.models import Tenant


class Command(JsonCommand):
    help = "Cancel an organisation's tasks and permanently delete its content. Its costs are kept, anonymised."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("slug")
        parser.add_argument("--confirm", default="", metavar="SLUG", help="the slug once more")

    def run(self, **options: Any) -> dict[str, Any]:
        if (tenant := Tenant.objects.filter(slug=options["slug"]).first()) is None:
            raise NotFound("No organisation has this slug.")
        start_erasure(Actor.from_system("erase_tenant"), tenant, options["confirm"])
        return {"tenant_id": str(tenant.pk), "slug": tenant.slug, "deleted_rows": erase_tenant(tenant)}

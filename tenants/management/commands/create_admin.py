from argparse import ArgumentParser
from typing import Any

from common.commands import JsonCommand
from tenants.accounts import create_admin
from tenants.audit import Actor


class Command(JsonCommand):
    help = "Create an InternalAdmin and print a random password and an internal API key."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", help="the login name")

    def run(self, **options: Any) -> dict[str, Any]:
        user, password, token = create_admin(Actor.from_system("create_admin"), options["name"])
        return {"username": user.username, "password": password, "api_key": token}

import factory
from django.contrib.auth.models import User
from rest_framework.test import APIClient

from agents.models import Agent, Product
from tenants.access import filter_internal_admin_permission
from tenants.accounts import issue_key
from tenants.audit import Actor
from tenants.models import KeyScope, Tenant

ACTOR = Actor.from_system("test")


class TenantFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = Tenant

    slug = factory.Sequence(lambda n: f"tenant-{n}")
    name = factory.LazyAttribute(lambda tenant: tenant.slug.title())


class AgentFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = Agent

    tenant = factory.SubFactory(TenantFactory)
    name = factory.Sequence(lambda n: f"agent-{n}")


class ProductFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = Product

    tenant = factory.SubFactory(TenantFactory)
    name = factory.Sequence(lambda n: f"Product {n}")


class StaffFactory(factory.django.DjangoModelFactory):
    """Staff without the InternalAdmin permission."""

    class Meta:
        model = User

    username = factory.Sequence(lambda n: f"staff-{n}")
    is_staff = True


def make_internal_admin(**fields):
    user = StaffFactory(**fields)
    user.user_permissions.add(filter_internal_admin_permission().get())
    return user


def create_api_client(tenant=None, *, scopes=tuple(KeyScope.values), **fields):
    """Return an API client with a new key, exposed as `.key` and `.token`. Pass `user` for an internal key."""
    client = APIClient()
    client.key, client.token = issue_key(ACTOR, tenant=tenant, name="test", scopes=list(scopes), **fields)
    client.credentials(HTTP_AUTHORIZATION=f"Bearer {client.token}")
    return client

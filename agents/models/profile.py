from django.db import models

from agents.models.agent import Agent
from tenants.models import Tenant


class StoredProfile(models.Model):
    """What an agent has learned from its finished tasks. It holds structure and counts, and no value."""

    agent = models.OneToOneField(Agent, models.CASCADE, primary_key=True, related_name="+")
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    # A `runtime.agent.learning.profile.AgentProfile` as JSON.
    content = models.TextField()
    # New with each write, which is conditional on the previous one. A counter would repeat its values after a reset.
    revision = models.UUIDField()

    def __str__(self) -> str:
        return f"Profile of agent {self.pk}"

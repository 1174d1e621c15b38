"""Stores what each agent has learned. An update is one conditional statement, so workers never wait for each other."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import TTLCache
from django.db import transaction
from pydantic import ValidationError

from agents.models import Agent, StoredProfile
from runtime.agent.learning.profile import AgentProfile, dump_profile, load_profile

# From this many tasks on, a profile is read and updated at most once in `REFRESH_SECONDS`, so most tasks run no query.
STABLE_TASK_COUNT = 32
REFRESH_SECONDS = 60

_MAX_UPDATE_ATTEMPTS = 3
_MAX_CACHED_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class LoadedProfile:
    profile: AgentProfile = field(default_factory=AgentProfile)
    # None if no row exists.
    revision: uuid.UUID | None = None
    character_count: int = 0

    @property
    def is_stable(self) -> bool:
        return self.profile.task_count >= STABLE_TASK_COUNT


_cache: TTLCache[uuid.UUID, LoadedProfile] = TTLCache(
    _MAX_CACHED_CHARACTERS, REFRESH_SECONDS, getsizeof=lambda loaded: loaded.character_count + 1_000
)
_cache_lock = threading.Lock()


def get_profile(agent_id: uuid.UUID) -> LoadedProfile:
    """Return the agent's profile: from this process's cache if it is stable, and otherwise from the database."""
    cached = _get_cached_profile(agent_id)
    return cached if cached and cached.is_stable else read_profile(agent_id)


def read_profile(agent_id: uuid.UUID) -> LoadedProfile:
    loaded, cached = LoadedProfile(), _get_cached_profile(agent_id)
    for revision, content in StoredProfile.objects.filter(pk=agent_id).values_list("revision", "content"):
        loaded = LoadedProfile(revision=revision)
        # A profile in an unknown format is learned again.
        with suppress(ValidationError):
            profile = cached.profile if cached and cached.revision == revision else load_profile(content)
            loaded = LoadedProfile(profile, revision, len(content))
    return _cache_profile(agent_id, loaded)


def update_stored_profile(agent: Agent, now: float, update: Callable[[AgentProfile], AgentProfile]) -> None:
    """Store the result of `update`, unless the profile is stable and recent, or other workers keep changing it."""
    loaded = _get_cached_profile(agent.pk) or read_profile(agent.pk)
    for _ in range(_MAX_UPDATE_ATTEMPTS):
        if loaded.is_stable and now - loaded.profile.updated_at < REFRESH_SECONDS:
            return
        profile, revision = update(loaded.profile), uuid.uuid4()
        content = dump_profile(profile)
        if loaded.revision:
            rows = StoredProfile.objects.filter(pk=agent.pk, revision=loaded.revision)
            is_stored = bool(rows.update(content=content, revision=revision))
        else:
            is_stored = _insert_profile(agent, content, revision)
        if is_stored:
            _cache_profile(agent.pk, LoadedProfile(profile, revision, len(content)))
            return
        loaded = read_profile(agent.pk)


@transaction.atomic
def _insert_profile(agent: Agent, content: str, revision: uuid.UUID) -> bool:
    # The lock orders this after a deletion of the agent, whose running task must not create its profile again.
    if not Agent.objects.select_for_update(no_key=True).filter(pk=agent.pk).exists():
        return False
    defaults = {"tenant_id": agent.tenant_id, "content": content, "revision": revision}
    return StoredProfile.objects.get_or_create(pk=agent.pk, defaults=defaults)[1]


def delete_profile(agent_id: uuid.UUID) -> None:
    """Delete the profile. Other processes may use their copy of a stable one for `REFRESH_SECONDS` more."""
    StoredProfile.objects.filter(pk=agent_id).delete()
    with _cache_lock:
        _cache.pop(agent_id, None)


def _get_cached_profile(agent_id: uuid.UUID) -> LoadedProfile | None:
    with _cache_lock:
        return _cache.get(agent_id)


def _cache_profile(agent_id: uuid.UUID, loaded: LoadedProfile) -> LoadedProfile:
    with _cache_lock:
        _cache[agent_id] = loaded
    return loaded

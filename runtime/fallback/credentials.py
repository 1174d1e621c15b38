"""The credentials and providers that one caller may use, and the order in which its keys are tried."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runtime.providers.endpoint import Endpoint


@dataclass(frozen=True)
class Credentials:
    """What a router uses in addition to the environment's keys. Both mappings are by provider name."""

    platform_endpoints: Mapping[str, Sequence[Endpoint]] = field(default_factory=dict)
    # A provider maps to an empty sequence if all of the tenant's keys for it are disabled.
    tenant_endpoints: Mapping[str, Sequence[Endpoint]] = field(default_factory=dict)
    # None allows every provider.
    allowed_providers: frozenset[str] | None = None
    # Whether a call may move from one of `tenant_endpoints` to the operator's keys.
    allow_platform_credentials: bool = False

    def allows_provider(self, provider_name: str) -> bool:
        return self.allowed_providers is None or provider_name in self.allowed_providers

    def requires_tenant_key(self, provider_name: str) -> bool:
        return provider_name in self.tenant_endpoints and not self.allow_platform_credentials


NO_STORED_CREDENTIALS = Credentials()


def rank_endpoints(endpoints: Sequence[Endpoint], affinity_key: str) -> Sequence[Endpoint]:
    """Order `endpoints` by weighted rendezvous hashing of `affinity_key`.

    Each comes first for a share of all affinity keys that is proportional to its weight. Adding or removing one moves
    only its own share, and rotating its key moves nothing.
    """
    if len(endpoints) < 2:
        return endpoints

    def compute_score(endpoint: Endpoint) -> float:
        digest = hashlib.blake2b(f"{affinity_key}/{endpoint.options.id}".encode(), digest_size=6).digest()
        return -math.log((int.from_bytes(digest) + 1) / 2**48) / endpoint.options.weight

    return sorted(endpoints, key=compute_score)

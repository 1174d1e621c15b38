"""What a provider's official SDK supplies: the HTTP client class, and the headers of each request.

Kernova sends the request itself, because an SDK's `post` would add about half to the CPU time of a routed call.
"""

import importlib
from weakref import WeakValueDictionary

import httpx2

from runtime.catalogue import Provider
from runtime.providers.connections import ClientPool

# The version of the Messages API that `messages.py` implements.
_ANTHROPIC_VERSION = "2026-10-21"
_TELEMETRY_PREFIX = "x-stainless-"
_SDK_KEY_HEADERS = ("authorization", "x-api-key")
# By SDK name and address. A connection holds no credential, so any number of stored keys share one pool, which is
# closed with the last of them.
_shared_pools: WeakValueDictionary[tuple[str, str], ClientPool] = WeakValueDictionary()


class SdkClient:
    """`sdk_name` is "openai" or "anthropic". Importing either package takes seconds, so `__init__` does it."""

    def __init__(
        self, sdk_name: str, provider: Provider, base_url: str, api_key: str, *, is_stored_key: bool = False
    ) -> None:
        sdk = importlib.import_module(sdk_name)
        self.client_pool = ClientPool(sdk.DefaultHttpxClient)
        if is_stored_key:
            self.client_pool = _shared_pools.setdefault((sdk_name, base_url), self.client_pool)
        client_class = sdk.Anthropic if sdk_name == "anthropic" else sdk.OpenAI
        # This HTTP client sends nothing. A default one would load the CA certificates.
        self._http_client = httpx2.Client(transport=httpx2.BaseTransport())
        # The SDKs reject an empty key, and a server that needs none ignores this one.
        self._client = client_class(api_key=api_key or "none", base_url=base_url, http_client=self._http_client)
        self._sends_environment_headers = provider.name == sdk_name and not is_stored_key
        self._key_headers = _build_key_headers(provider.key_header, api_key) if provider.key_header else {}
        self._protocol_headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if sdk_name == "anthropic":
            self._protocol_headers["anthropic-version"] = _ANTHROPIC_VERSION

    def build_headers(self) -> dict[str, str]:
        """Return the headers by lower-case name, without the SDK's telemetry."""
        sources = [
            self._http_client.headers,
            self._protocol_headers,
            {"User-Agent": self._client.user_agent},
            self._client.auth_headers,
        ]
        if self._sends_environment_headers:
            # These include values of OPENAI_* or ANTHROPIC_* variables, which belong to the environment's key.
            sources.append(self._client.default_headers)
        headers = {name.lower(): value for source in (*sources, self._key_headers) for name, value in source.items()}
        # An SDK marks an unset header with an `Omit` object.
        return {
            name: value
            for name, value in headers.items()
            if isinstance(value, str) and not name.startswith(_TELEMETRY_PREFIX)
        }


def _build_key_headers(key_header: str, api_key: str) -> dict[str, str | None]:
    """Return `key_header` with `api_key`, and None for the SDKs' own key headers, so that the key is sent once."""
    value = f"Bearer {api_key}" if key_header == "authorization" else api_key
    return {**dict.fromkeys(_SDK_KEY_HEADERS), key_header: value if api_key else None}

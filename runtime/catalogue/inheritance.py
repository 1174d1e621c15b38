"""Expands a provider's `preset` and a model's `like`, before the catalogue is validated.

A value of the wrong type is left as it is, so that validation reports it.
"""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from runtime.text.input_errors import InvalidInput

_PRICES = "usd_per_million_tokens"


def clear_replaced_entries(shipped: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Empty each `shipped` entry whose override has a `preset` or `like`, and so inherits from that instead.

    Otherwise the shipped values would take precedence, and a cloud's key would go to the shipped `base_url`.
    """
    for section, parent_key in (("providers", "preset"), ("models", "like")):
        entries = overrides.get(section)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            if isinstance(entry, dict) and entry.get(parent_key) and name in shipped[section]:
                shipped[section][name] = {}


def expand_inherited_entries(data: Any) -> Any:
    if not (isinstance(data, dict) and all(isinstance(data.get(name), dict) for name in ("providers", "models"))):
        return data
    presets = data["presets"] if isinstance(data.get("presets"), dict) else {}
    providers = {name: _expand_preset(name, entry, presets) for name, entry in data["providers"].items()}
    models = {name: _expand_like(name, entry, data["models"], providers) for name, entry in data["models"].items()}
    return data | {"providers": providers, "models": models}


def _expand_preset(name: str, entry: Any, presets: dict[str, Any]) -> Any:
    if not (isinstance(entry, dict) and isinstance(preset_name := entry.get("preset"), str)):
        return entry
    if not isinstance(preset := presets.get(preset_name), dict):
        choices = f"choose from {', '.join(map(str, presets))}" if presets else "the file needs `extends: shipped`"
        raise InvalidInput(f"providers.{name}.preset", f"no preset is named '{preset_name}'; {choices}")
    return preset | entry


def _expand_like(name: str, entry: Any, models: dict[str, Any], providers: dict[str, Any]) -> Any:
    if not (isinstance(entry, dict) and isinstance(base_id := entry.get("like"), str)):
        return entry
    if base_id == name:
        raise InvalidInput(f"models.{name}.like", f"names the model itself; give this one another id than '{name}'")
    if not isinstance(base := models.get(base_id), dict):
        raise InvalidInput(f"models.{name}.like", f"no model is named '{base_id}'")
    if original_id := base.get("like") or base.get("served_as"):
        raise InvalidInput(f"models.{name}.like", f"'{base_id}' takes its prices from '{original_id}'; name that one")
    provider = providers.get(str(entry.get("provider")))
    provider = provider if isinstance(provider, dict) else {}
    # `provider` is not inherited: an omission would silently send the requests to the original provider.
    inherited = {key: value for key, value in base.items() if key != "provider"}
    inherited["provider_model"] = f"{provider.get('model_prefix', '')}{base.get('provider_model') or base_id}"
    with suppress(ArithmeticError, AttributeError, KeyError):
        multiplier = Decimal(str(provider["inherited_price_multiplier"]))
        inherited[_PRICES] = {key: rate and Decimal(str(rate)) * multiplier for key, rate in base[_PRICES].items()}
    return inherited | entry

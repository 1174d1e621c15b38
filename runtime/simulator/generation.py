"""Generation parameters: the values that a provider rejects, and those that constrain the reply."""

from dataclasses import replace

from runtime.simulator import checks
from runtime.simulator.checks import Json
from runtime.simulator.errors import require
from runtime.simulator.prompt import ParsedPrompt
from runtime.simulator.steps import Call, Say

_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
_KIMI_FIXED_VALUES = {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0, "presence_penalty": 0}


def read_generation_parameters(prompt: ParsedPrompt, protocol: str, body: Json) -> None:
    """Call this after the request's tools and messages are read."""
    _check_sampling(prompt, body)
    _read_stop_sequences(prompt, "stop_sequences" if protocol == "messages" else "stop", body)
    # Ollama ignores `tool_choice` and `parallel_tool_calls`.
    if prompt.model.provider != "ollama":
        _read_tool_choice(prompt, body)


def _check_sampling(prompt: ParsedPrompt, body: Json) -> None:
    model = prompt.model
    for name, (minimum, maximum) in _RANGES.items():
        if (value := body.get(name)) is None:
            continue
        message = f"Invalid '{name}': expected a number from {minimum} to {maximum}."
        require(isinstance(value, int | float) and minimum <= value <= maximum, message, "invalid_value", name)
        if model.provider == "moonshot":
            require(value == _KIMI_FIXED_VALUES[name], f"invalid {name}: only {_KIMI_FIXED_VALUES[name]} is allowed")
    verbosity = body.get("verbosity") or checks.require_type(body.get("text") or {}, dict, "text").get("verbosity")
    if verbosity is not None:
        checks.require_one_of(verbosity, ("low", "medium", "high") if model.efforts else ("medium",), "verbosity")
    unsupported_names = {
        "openai": ("frequency_penalty", "presence_penalty") if prompt.is_reasoning else (),
        "xai": ("frequency_penalty", "presence_penalty"),
        "gemini": ("frequency_penalty", "presence_penalty", "seed"),
    }
    for name in unsupported_names.get(model.provider, ()):
        _reject_parameter(body, name)


def _reject_parameter(body: Json, name: str) -> None:
    message = f"Unsupported parameter: '{name}' is not supported with this model."
    require(body.get(name) is None, message, "unsupported_parameter", name)


def _read_stop_sequences(prompt: ParsedPrompt, name: str, body: Json) -> None:
    provider, value = prompt.model.provider, body.get(name) or []
    if provider in ("openai", "xai") and prompt.model.efforts:
        _reject_parameter(body, name)
    values = [value] if isinstance(value, str) and name == "stop" else checks.require_type(value, list, name)
    sequences = [checks.require_type(sequence, str, name) for sequence in values]
    max_count = {"openai": 4, "moonshot": 5, "gemini": 5}.get(provider, len(sequences))
    require(len(sequences) <= max_count, f"Invalid '{name}': array too long.", "array_above_max_length", name)
    for sequence in sequences:
        require(provider != "anthropic" or sequence.strip(), f"{name}: each stop sequence must contain non-whitespace")
        require(provider != "moonshot" or len(sequence.encode()) <= 32, f"{name}: a sequence is longer than 32 bytes")
    prompt.stop_sequences = list(filter(None, sequences))


def _read_tool_choice(prompt: ParsedPrompt, body: Json) -> None:
    tools, choice = prompt.conversation.tools, body.get("tool_choice") or "auto"
    if isinstance(choice, str):
        choice = {"type": checks.require_one_of(choice, ("auto", "none", "required"), "tool_choice")}
    choice = checks.require_type(choice, dict, "tool_choice")
    if choice.get("type") in ("function", "tool"):
        name = checks.require_type(choice.get("function", choice), dict, "tool_choice.function").get("name")
        prompt.forced_tools = [checks.require_one_of(name, tools, "tool_choice.name")]
    elif choice.get("type") in ("required", "any"):
        require(tools, "'tool_choice' is only allowed when 'tools' are specified.", param="tool_choice")
        prompt.forced_tools = list(tools)
    if choice.get("type") == "none":
        checks.reject_unknown_fields(choice, ("type",), "tool_choice")
        prompt.max_call_count = 0
    elif body.get("parallel_tool_calls") is False or choice.get("disable_parallel_tool_use"):
        prompt.max_call_count = 1


def constrain_reply(prompt: ParsedPrompt, say: Say) -> tuple[Say, str | None]:
    """Return what the request lets the model generate of `say`, and the stop sequence that ends it."""
    if prompt.forced_tools:
        calls = [call for call in say.calls if call.name in prompt.forced_tools] or [Call(prompt.forced_tools[0])]
        say = replace(say, text="", calls=calls)
    if prompt.max_call_count is not None and len(say.calls) > prompt.max_call_count:
        say = replace(say, calls=say.calls[: prompt.max_call_count])
    if matches := [sequence for sequence in prompt.stop_sequences if sequence in say.text]:
        sequence = min(matches, key=lambda match: say.text.index(match) + len(match))
        return replace(say, text=say.text.partition(sequence)[0], calls=()), sequence
    return say, None

"""Rewrites a request so that it holds only the parameters that one model takes, with the same meaning."""

from dataclasses import replace
from typing import Any

from runtime.catalogue import Model, Provider
from runtime.catalogue.parameters import ParameterName, ParameterSupport, get_default_support
from runtime.parameters import SAMPLING_DEFAULTS, ResponseFormat
from runtime.requests import NO_TOOLS, ModelRequest
from runtime.toolset import ToolSet

_MAX_CHAT_STOP_SEQUENCES = 4
_JSON_INSTRUCTION = "Write your answer as JSON, with no other text and no code fence."
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers concise.", "high": "Make your answers thorough and detailed."}


class UnsupportedParameter(Exception):
    """A model cannot honour `parameter`. The message names it."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


def get_parameter_support(model: Model, provider: Provider, name: ParameterName) -> ParameterSupport:
    default = get_default_support(model.api or provider.api, name)
    if default is None:
        return "never"
    return model.parameters.get(name, provider.parameters.get(name, default))


def supports_structured_output(model: Model, provider: Provider, tools: ToolSet) -> bool:
    support = model.structured_output or provider.structured_output
    return support == "always" or (support == "without_tools" and not tools)


def adapt_parameters(request: ModelRequest, model: Model, provider: Provider) -> ModelRequest:
    """Return the request to render for `model`. Raises `UnsupportedParameter`.

    The caller must still pass the reply to `reply_limits.limit_reply` and `reply_validation.validate_reply`.
    """
    return _ParameterAdapter(request, model, provider).build_request()


class _ParameterAdapter:
    def __init__(self, request: ModelRequest, model: Model, provider: Provider) -> None:
        self._request, self._model, self._provider = request, model, provider
        self._api = model.api or provider.api
        self._parameters, self._tools, self._effort = request.parameters, request.tools, request.effort
        self._can_disable_reasoning = "none" in model.efforts or model.can_disable_thinking
        self._instructions: list[str] = []

    def build_request(self) -> ModelRequest:
        if not (self._parameters.allows_reasoning or self._can_disable_reasoning):
            # The nearest effort is then the model's lowest.
            self._effort = "none"
            self._update_parameters(allows_reasoning=True)
        self._adapt_tool_choice()
        self._adapt_sampling()
        self._adapt_tool_options()
        self._adapt_stop()
        self._adapt_verbosity()
        if self._parameters.response_format:
            self._adapt_response_format(self._parameters.response_format)
        request = self._request
        layers, breakpoints = request.layers, request.layer_breakpoints
        if self._instructions:
            layers = (*layers, "\n\n".join(self._instructions))
            breakpoints = None if breakpoints is None else (*breakpoints, None)
        elif self._parameters is request.parameters and self._tools is request.tools:
            return request
        return replace(
            request,
            parameters=self._parameters,
            tools=self._tools,
            effort=self._effort,
            layers=layers,
            layer_breakpoints=breakpoints,
        )

    def _update_parameters(self, **changes: Any) -> None:
        self._parameters = replace(self._parameters, **changes)

    def _get_support(self, name: ParameterName) -> ParameterSupport:
        return get_parameter_support(self._model, self._provider, name)

    def _is_supported(self, name: ParameterName) -> bool:
        match self._get_support(name):
            case "without_reasoning":
                return not self._may_reason()
            case "without_tools":
                return not self._tools
            case support:
                return support == "always"

    def _may_reason(self) -> bool:
        model = self._model
        if self._tools and self._api == "chat" and model.effort_with_chat_tools:
            return model.effort_with_chat_tools != "none"
        return bool(model.efforts) and self._parameters.allows_reasoning and model.select_effort(self._effort) != "none"

    def _enable_parameter(self, name: ParameterName, *, may_disable_reasoning: bool) -> bool:
        """Return whether the model takes `name`, after disabling its reasoning if that is necessary."""
        needs_no_reasoning = self._get_support(name) == "without_reasoning"
        if needs_no_reasoning and may_disable_reasoning and self._can_disable_reasoning:
            self._update_parameters(allows_reasoning=False)
        return self._is_supported(name)

    def _adapt_tool_choice(self) -> None:
        choice, tool_name = self._parameters.tool_choice, self._parameters.required_tool
        if choice == "none" and not (self._model.tools and self._is_supported("tool_choice_none")):
            self._tools = NO_TOOLS
            self._update_parameters(tool_choice="auto")
        if choice != "required":
            return
        if not (self._tools.has_tool(tool_name) if tool_name else self._tools):
            raise UnsupportedParameter("tool_choice", "`tool_choice` requires a tool that the request does not have.")
        if not self._enable_parameter("tool_choice_required", may_disable_reasoning=True):
            raise UnsupportedParameter("tool_choice", "It does not support a `tool_choice` that forces a tool call.")
        if tool_name and not self._is_supported("tool_choice_named"):
            self._tools = ToolSet(tuple(schema for schema in self._tools.schemas if schema.name == tool_name))
            self._update_parameters(required_tool="")

    def _adapt_sampling(self) -> None:
        for name, protocol_default in SAMPLING_DEFAULTS.items():
            if (value := getattr(self._parameters, name)) is None or self._is_supported(name):
                continue
            support = self._get_support(name)
            if value == (protocol_default if isinstance(support, str) else support):
                self._update_parameters(**{name: None})
            elif not self._enable_parameter(name, may_disable_reasoning=self._effort in (None, "none")):
                condition = " while it reasons" if support == "without_reasoning" else ""
                raise UnsupportedParameter(name, f"It does not support `{name}` = {value}{condition}.")

    def _adapt_tool_options(self) -> None:
        if self._tools.has_strict_tool and not self._is_supported("strict_tools"):
            self._tools = ToolSet(tuple(replace(schema, strict=False) for schema in self._tools.schemas))
        if not (self._parameters.parallel_tool_calls or self._is_supported("parallel_tool_calls")):
            self._update_parameters(parallel_tool_calls=True)

    def _adapt_stop(self) -> None:
        """Keep the sequences that the provider takes. They save output tokens; `limit_reply` applies them all."""
        if not (stop := self._parameters.stop):
            return
        if not self._is_supported("stop"):
            stop = ()
        elif self._api == "messages":
            stop = tuple(sequence for sequence in stop if sequence.strip())
        else:
            stop = tuple(filter(None, stop))[:_MAX_CHAT_STOP_SEQUENCES]
        self._update_parameters(stop=stop)

    def _adapt_verbosity(self) -> None:
        if (verbosity := self._parameters.verbosity) and not self._is_supported("verbosity"):
            self._update_parameters(verbosity=None)
            if instruction := _VERBOSITY_INSTRUCTIONS.get(verbosity):
                self._instructions.append(instruction)

    def _adapt_response_format(self, response_format: ResponseFormat) -> None:
        schema, description = response_format.schema, response_format.description
        if not schema:
            # OpenAI rejects its JSON mode unless the prompt mentions JSON.
            self._instructions.append(f"{_JSON_INSTRUCTION} It must be one object.")
            if not self._is_supported("json_object"):
                self._update_parameters(response_format=None)
            return
        is_native = self._is_supported("json_schema") or supports_structured_output(
            self._model, self._provider, self._tools
        )
        # The format of Messages is always strict, so it rejects many schemas, and it has no description.
        if not is_native or (self._api == "messages" and not response_format.strict):
            self._instructions.append(f"{_JSON_INSTRUCTION} It must match this JSON Schema:\n{schema}")
            self._update_parameters(response_format=None)
        if description and (self._api == "messages" or not is_native):
            self._instructions.append(f"The purpose of the answer's format: {description}")

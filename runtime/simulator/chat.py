"""The Chat Completions protocol, in the dialects of OpenAI, xAI, Kimi, Gemini and Ollama."""

import re
import time

from runtime.simulator import checks, documents, images, reasoning_state
from runtime.simulator.cache_options import BREAKPOINT_FIELD, CacheOptions
from runtime.simulator.checks import Json, split_names
from runtime.simulator.conversation import parse_arguments, serialize_arguments
from runtime.simulator.errors import require
from runtime.simulator.output_formats import check_strict_schema
from runtime.simulator.prompt import ParsedPrompt
from runtime.simulator.reply import SimulatedReply
from runtime.simulator.steps import Call

_COMMON_PARAMETERS = split_names("""
    model messages tools tool_choice parallel_tool_calls max_tokens max_completion_tokens reasoning_effort temperature
    top_p stop seed n response_format frequency_penalty presence_penalty logprobs top_logprobs stream stream_options
    user
""")
_PROVIDER_PARAMETERS = {
    "openai": split_names("""
        audio function_call functions logit_bias metadata modalities moderation prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention safety_identifier service_tier store verbosity web_search_options
    """),
    "xai": split_names("deferred logit_bias search_parameters web_search_options"),
    "moonshot": split_names("prompt_cache_key safety_identifier thinking"),
    "gemini": split_names("audio extra_body modalities service_tier"),
    "ollama": split_names("keep_alive logit_bias options reasoning"),
}
# Servers ignore most unknown keys in a message. These hold one provider's state, and the others reject them.
_PROVIDER_BY_FIELD = {
    "reasoning_content": "moonshot",
    "extra_content": "gemini",
    "cache_control": "",
    "thinking_blocks": "",
}
_SIGNATURE_PLACEHOLDER = "skip_thought_signature_validator"


def read_request(prompt: ParsedPrompt, body: Json, headers: dict[str, str]) -> None:
    model = prompt.model
    checks.reject_unknown_fields(body, _COMMON_PARAMETERS | _PROVIDER_PARAMETERS[model.provider])
    effort = body.get("reasoning_effort")
    prompt.is_reasoning = checks.is_reasoning_enabled(effort, model, "reasoning_effort")
    if prompt.is_reasoning and model.provider in ("openai", "moonshot"):
        checks.reject_sampling_parameters(body)
    prompt.output_limit = _read_output_limit(prompt, body)

    tools = checks.read_tool_list(body.get("tools"), model)
    require(
        not tools or model.chat_tools == "always" or (model.chat_tools == "without_reasoning" and effort == "none"),
        f"Function tools with reasoning_effort are not supported for {model.id} in /v1/chat/completions. "
        "Please use /v1/responses instead.",
        param="reasoning_effort",
    )
    if model.provider == "openai":
        require(body.get("tools") != [], "Invalid 'tools': empty array.", "empty_array", "tools")
        require(tools or not body.get("tool_choice"), "'tool_choice' is only allowed when 'tools' are specified.")
    named_choice = isinstance(body.get("tool_choice"), dict)
    require(model.forced_tool_choice or not named_choice, "tool_choice 'specified' is incompatible with thinking.")

    reader = _RequestReader(prompt, body)
    if model.provider == "xai":
        prompt.cache_key = headers.get("x-grok-conv-id", "")
    for path, tool in tools:
        reader.read_tool(tool, path)
    reader.read_messages(checks.read_objects(body.get("messages"), "messages"))


def _read_output_limit(prompt: ParsedPrompt, body: Json) -> int:
    model = prompt.model
    if model.provider == "openai" and model.efforts:
        message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        require(body.get("max_tokens") is None, message, "unsupported_parameter", "max_tokens")
    # Ollama ignores the newer name.
    uses_new_name = body.get("max_completion_tokens") is not None and model.provider != "ollama"
    name = "max_completion_tokens" if uses_new_name else "max_tokens"
    return checks.read_output_limit(body.get(name), model, name)


class _RequestReader:
    def __init__(self, prompt: ParsedPrompt, body: Json) -> None:
        self.prompt, self.provider = prompt, prompt.model.provider
        self.cache = CacheOptions(prompt, body, ("30m",))
        self.pending_call_ids: set[str] = set()

    def read_tool(self, tool: Json, path: str) -> None:
        checks.reject_unknown_fields(tool, ("type", "function"), path)
        checks.require_one_of(tool.get("type"), ("function",), f"{path}.type")
        path = f"{path}.function"
        function = checks.require_type(tool.get("function"), dict, path)
        checks.reject_unknown_fields(function, ("name", "description", "parameters", "strict"), path)
        schema = checks.require_object_schema(function.get("parameters") or {"type": "object"}, f"{path}.parameters")
        name = checks.require_identifier(function.get("name"), 64, f"{path}.name")
        if function.get("strict"):
            check_strict_schema(self.provider, schema, f"{path}.parameters")
        self.prompt.add_tool(name, function.get("description"), schema)

    def read_messages(self, messages: list[tuple[str, Json]]) -> None:
        require(messages, "Invalid 'messages': empty array.", "empty_array", "messages")
        roles = ["system", "user", "assistant", "tool"] + ([] if self.provider == "moonshot" else ["developer"])
        for path, message in messages:
            role = checks.require_one_of(message.get("role"), roles, f"{path}.role")
            role = "system" if role == "developer" else role
            self._reject_foreign_fields(message, path)
            if self.prompt.model.mistral_rules and role == "user" and (turns := self.prompt.conversation.turns):
                require(turns[-1].role != "tool", "Unexpected role 'user' after role 'tool'")
            if role == "tool":
                self._open_result(message, path)
            else:
                self._require_tool_results()
                self.prompt.open_turn(role)
            if role == "assistant":
                self._read_assistant_message(message, path)
            else:
                self._read_content(role, message.get("content"), f"{path}.content")
                self.prompt.blocks[-1].ends_input = True
        self._require_tool_results()

    def _reject_foreign_fields(self, value: Json, path: str) -> None:
        foreign = {
            name for name, owner in _PROVIDER_BY_FIELD.items() if owner != self.provider and value.get(name) is not None
        }
        if not self.prompt.model.reasoning_details:
            foreign.add("reasoning_details")
        checks.reject_unknown_fields(value, value.keys() - foreign - {BREAKPOINT_FIELD}, path)

    def _require_tool_results(self) -> None:
        require(
            not self.pending_call_ids,
            "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
            f"'tool_call_id'. These did not have response messages: {', '.join(sorted(self.pending_call_ids))}",
            param="messages",
        )

    def _validate_call_id(self, value: object, path: str) -> str:
        if self.prompt.model.mistral_rules:
            message = f"Tool call id was {value} but must be a-z, A-Z, 0-9, with a length of 9."
            require(re.fullmatch(r"[a-zA-Z0-9]{9}", str(value)), message)
        return checks.require_string(value, 40 if self.provider == "openai" else 1024, path)

    def _open_result(self, message: Json, path: str) -> None:
        call_id = self._validate_call_id(message.get("tool_call_id"), f"{path}.tool_call_id")
        error_message = (
            f"Invalid '{path}': a message with role 'tool' must answer a preceding message with 'tool_calls'."
        )
        require(call_id in self.pending_call_ids, error_message, param=path)
        self.pending_call_ids.remove(call_id)
        self.prompt.open_result(call_id)

    def _read_content(self, role: str, content: object, path: str) -> None:
        kinds = {"user": ("text", "image_url", "input_audio", "file"), "assistant": ("text", "refusal")}
        require(content != [], f"Invalid '{path}': empty array.", "empty_array", path)
        for part_path, part in checks.read_content_parts(content, "text", path):
            kind = checks.require_one_of(part.get("type"), kinds.get(role, ("text",)), f"{part_path}.type")
            checks.reject_unknown_fields(
                part, ("type", kind) if kind == "refusal" else ("type", kind, BREAKPOINT_FIELD), part_path
            )
            if kind in ("text", "refusal"):
                text = checks.require_type(part.get(kind), str, f"{part_path}.{kind}")
                require(text or role == "tool" or self.provider != "moonshot", f"'{part_path}' must not be empty")
                self.prompt.add_text(role, text)
            elif kind == "image_url":
                image = checks.require_type(part.get(kind), dict, f"{part_path}.{kind}")
                images.add_image(self.prompt, role, image, image.get("url"), image.get("detail"))
            elif kind == "file":
                file = checks.require_type(part.get(kind), dict, f"{part_path}.file")
                checks.reject_unknown_fields(file, ("file_data", "file_id", "filename"), f"{part_path}.file")
                documents.add_openai_file(self.prompt, role, file, f"{part_path}.file")
            else:
                self.prompt.add_attachment(role, checks.require_type(part.get(kind), dict, f"{part_path}.{kind}"))
            self.cache.apply_breakpoint(part, part_path)

    def _read_assistant_message(self, message: Json, path: str) -> None:
        require(message.get("tool_calls") != [], f"Invalid '{path}.tool_calls': empty array.", "empty_array")
        calls = checks.read_objects(message.get("tool_calls") or [], f"{path}.tool_calls")
        reasoning = checks.require_type(message.get("reasoning_content") or "", str, f"{path}.reasoning_content")
        if calls and self.provider == "moonshot" and self.prompt.is_reasoning:
            require(reasoning, f"thinking is enabled but reasoning_content is missing in tool call message {path}")
        if reasoning:
            self.prompt.add_block("reasoning", reasoning)
        if calls and self.prompt.model.reasoning_details:
            self._read_reasoning_details(message, path)
        if calls and self.provider == "gemini":
            self._read_thought_signature(*calls[0])
        if message.get("content") or not (calls or message.get("refusal")):
            self._read_content("assistant", message.get("content"), f"{path}.content")
        for call_path, call in calls:
            self._reject_foreign_fields(call, call_path)
            checks.require_one_of(call.get("type"), ("function",), f"{call_path}.type")
            function = checks.require_type(call.get("function"), dict, f"{call_path}.function")
            name = checks.require_identifier(function.get("name"), None, f"{call_path}.function.name")
            arguments = checks.require_type(function.get("arguments"), str, f"{call_path}.function.arguments")
            call_id = self._validate_call_id(call.get("id"), f"{call_path}.id")
            require(
                call_id not in self.pending_call_ids, f"Invalid '{call_path}.id': duplicate tool call id {call_id}."
            )
            self.pending_call_ids.add(call_id)
            self.prompt.add_call(Call(name, parse_arguments(arguments), call_id))

    def _read_reasoning_details(self, message: Json, path: str) -> None:
        require(message.get("reasoning_details"), f"{path}: reasoning details must be preserved in each request.")
        for _, detail in checks.read_objects(message["reasoning_details"], f"{path}.reasoning_details"):
            token_count = reasoning_state.decode_token_count(self.prompt, str(detail.get("data")))
            require(token_count is not None, f"{path}: the reasoning details are corrupted.")
            self.prompt.add_block("reasoning", detail["data"], token_count)

    def _read_thought_signature(self, path: str, call: Json) -> None:
        extra = checks.require_type(call.get("extra_content") or {}, dict, f"{path}.extra_content")
        signature = checks.require_type(extra.get("google") or {}, dict, f"{path}.extra_content.google").get(
            "thought_signature"
        )
        require(signature, f"Function call is missing a thought_signature in functionCall parts: {path}.")
        if signature != _SIGNATURE_PLACEHOLDER:
            token_count = reasoning_state.decode_token_count(self.prompt, str(signature))
            require(token_count is not None, "Corrupted thought signature.")
            self.prompt.add_block("reasoning", str(signature), token_count)


def render_response(prompt: ParsedPrompt, reply: SimulatedReply) -> Json:
    provider = prompt.model.provider
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.stop == "refusal":
        message |= {"content": None, "refusal": reply.text or "I can't help with that."}
    if reply.calls:
        message["tool_calls"] = [_render_tool_call(call) for call in reply.calls]
        if provider == "gemini":
            signature = reasoning_state.encode_state(prompt, reply.reasoning_tokens)
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
    if provider == "moonshot":
        message["reasoning_content"] = " think" * max(reply.reasoning_tokens, 1)
    if provider == "ollama" and reply.reasoning_tokens and not prompt.model.reasoning_tags:
        message["reasoning"] = " think" * reply.reasoning_tokens
    if prompt.model.reasoning_details:
        message["reasoning_details"] = [
            {"type": "reasoning.encrypted", "data": reasoning_state.encode_state(prompt, reply.reasoning_tokens)}
        ]
    if prompt.model.reasoning_tags and reply.reasoning_tokens:
        opening_tag, closing_tag = prompt.model.reasoning_tags
        unfinished = reply.stop == "length" and not reply.text
        message["content"] = (
            opening_tag + " think" * reply.reasoning_tokens + ("" if unfinished else closing_tag + reply.text)
        )
    reasons = {None: "tool_calls" if reply.calls else "stop", "refusal": "stop", "failed": "error"}
    if provider == "gemini":
        reasons["content_filter"] = "content_filter: PROHIBITED_CONTENT"
    reasons["malformed_call"] = "function_call_filter: MALFORMED_FUNCTION_CALL"
    body = {
        "id": f"chatcmpl-{reply.id_seed[:24]}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": reply.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reasons.get(reply.stop, reply.stop)}],
    }
    if provider in ("openai", "gemini"):
        body["service_tier"] = reply.service_tier
    return body | {"usage": _render_usage(prompt, reply)} if reply.reports_usage else body


def _render_tool_call(call: Call) -> Json:
    arguments = None if call.arguments is None else serialize_arguments(call)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _render_usage(prompt: ParsedPrompt, reply: SimulatedReply) -> Json:
    provider, counts = prompt.model.provider, reply.counts
    usage: Json = {
        "prompt_tokens": counts.input,
        "completion_tokens": counts.output - (reply.reasoning_tokens if provider in ("xai", "gemini") else 0),
        "total_tokens": counts.input + counts.output,
    }
    details = {"cached_tokens": counts.cache_read}
    if counts.cache_write or provider in ("openai", "moonshot"):
        details["cache_write_tokens"] = counts.cache_write
    if provider not in ("gemini", "ollama"):
        usage["completion_tokens_details"] = {"reasoning_tokens": reply.reasoning_tokens}
    if prompt.model.cached_tokens_field:
        usage[prompt.model.cached_tokens_field] = counts.cache_read
    elif provider not in ("gemini", "ollama") or any(details.values()):
        usage["prompt_tokens_details"] = details
    if provider == "xai":
        usage["cost_in_usd_ticks"] = int(prompt.model.compute_cost(counts) * 10**10)
    return usage

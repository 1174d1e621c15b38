"""Anthropic's Messages protocol."""

import orjson

from runtime.simulator import checks, documents, images, reasoning_state
from runtime.simulator.cache import TTL_SECONDS
from runtime.simulator.checks import Json, split_names
from runtime.simulator.conversation import parse_arguments
from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.output_formats import check_strict_schema
from runtime.simulator.prompt import ParsedPrompt
from runtime.simulator.reply import SimulatedReply
from runtime.simulator.steps import Call

_PARAMETERS = split_names("""
    max_tokens messages model cache_control container diagnostics inference_geo metadata output_config service_tier
    speed stop_sequences stream system thinking tool_choice tools user_profile_id workspace_id
""")
_BETA_PARAMETERS = split_names("""
    billing_policy compaction context_management fallback_credit_token fallbacks mcp_servers resumption
    server_timeout_minutes thread
""")
_TOOL_FIELDS = split_names("""
    type name description input_schema cache_control allowed_callers eager_input_streaming input_examples strict
""")
_BLOCK_FIELDS = {
    "text": split_names("type text citations cache_control"),
    "image": split_names("type source transformations cache_control"),
    "document": split_names("type source citations context title cache_control"),
    "search_result": split_names("type source title content citations cache_control"),
    "thinking": split_names("type thinking signature"),
    "redacted_thinking": split_names("type data"),
    "tool_use": split_names("type id name input caller toolset_name cache_control"),
    "tool_result": split_names("type tool_use_id content is_error status toolset_name cache_control"),
}
_BLOCKS_BY_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "document", "search_result", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "tool": ("text", "image", "document", "search_result"),
}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_STOP_REASONS = {
    "length": "max_tokens",
    "content_filter": "refusal",
    "failed": "error",
    "malformed_call": "schema_enforcement_failed",
}


def read_request(prompt: ParsedPrompt, body: Json, headers: dict[str, str]) -> None:
    require(headers.get("anthropic-version"), "anthropic-version: header is required")
    betas = headers.get("anthropic-beta", "")
    checks.reject_unknown_fields(body, _PARAMETERS | _BETA_PARAMETERS if betas else _PARAMETERS)
    model = prompt.model
    prompt.output_limit = checks.read_output_limit(
        checks.require_type(body.get("max_tokens"), int, "max_tokens"), model, "max_tokens"
    )

    config = checks.require_type(body.get("output_config") or {}, dict, "output_config")
    checks.is_reasoning_enabled(config.get("effort"), model, "output_config.effort")
    default = {"type": "adaptive" if model.reasons else "disabled"}
    thinking = checks.require_type(body.get("thinking") or default, dict, "thinking")
    prompt.is_reasoning = (
        checks.require_one_of(thinking.get("type"), model.thinking_types, "thinking.type") != "disabled"
    )
    fields = ["type", "display", "budget_tokens" if thinking["type"] == "enabled" else ""]
    checks.reject_unknown_fields(thinking, [*fields, "block_binding" if _BINDING_BETA in betas else ""], "thinking")
    binding = checks.require_type(thinking.get("block_binding") or {}, dict, "thinking.block_binding")

    choice = checks.require_type(body.get("tool_choice") or {"type": "auto"}, dict, "tool_choice")
    choices = ("auto", "none", "any", "tool") if model.forced_tool_choice else ("auto", "none")
    checks.require_one_of(choice.get("type"), choices, "tool_choice.type")
    prompt.settings = orjson.dumps([choice["type"], choice.get("name"), thinking["type"], config.get("effort")])

    reader = _RequestReader(prompt, drops_unbound=binding.get("prefix_mismatch_behavior") == "drop_block")
    reader.read_tools(checks.read_tool_list(body.get("tools"), model))
    reader.read_blocks("system", body.get("system") or [], "system")
    reader.read_messages(checks.read_objects(body.get("messages"), "messages"))
    if not prompt.blocks[-1].ttl:
        reader.apply_cache_control(body, "request")
    reader.check_markers()


class _RequestReader:
    def __init__(self, prompt: ParsedPrompt, drops_unbound: bool) -> None:
        self.prompt, self.drops_unbound = prompt, drops_unbound
        self.marker_ttls: list[int] = []
        self.pending_call_ids: set[str] = set()

    def apply_cache_control(self, block: Json, path: str) -> None:
        if block.get("cache_control") is None:
            return
        path = f"{path}.cache_control"
        marker = checks.require_type(block["cache_control"], dict, path)
        checks.reject_unknown_fields(marker, ("type", "ttl"), path)
        checks.require_one_of(marker.get("type"), ("ephemeral",), f"{path}.type")
        self.marker_ttls.append(
            TTL_SECONDS[checks.require_one_of(marker.get("ttl", "5m"), ("5m", "1h"), f"{path}.ttl")]
        )
        self.prompt.blocks[-1].ttl = self.marker_ttls[-1]

    def check_markers(self) -> None:
        marker_count = len(self.marker_ttls)
        require(marker_count <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {marker_count}.")
        require(
            self.marker_ttls == sorted(self.marker_ttls, reverse=True),
            "A ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.",
        )

    def read_tools(self, tools: list[tuple[str, Json]]) -> None:
        for path, tool in tools:
            name = checks.require_identifier(tool.get("name"), 128, f"{path}.name")
            if tool.get("type") in (None, "custom"):
                checks.reject_unknown_fields(tool, _TOOL_FIELDS, path)
                checks.require_object_schema(tool.get("input_schema"), f"{path}.input_schema")
                if tool.get("strict"):
                    check_strict_schema("anthropic", tool["input_schema"], f"{path}.input_schema")
            self.prompt.add_tool(name, tool.get("description"), tool.get("input_schema", {}))
            self.apply_cache_control(tool, path)

    def read_messages(self, messages: list[tuple[str, Json]]) -> None:
        require(messages, "messages: at least one message is required")
        previous_role = ""
        next_roles = [*(message.get("role") for _, message in messages[1:]), "assistant"]
        for (path, message), next_role in zip(messages, next_roles, strict=True):
            checks.reject_unknown_fields(message, ("role", "content"), path)
            role = checks.require_one_of(message.get("role"), ("user", "assistant", "system"), f"{path}.role")
            require(message.get("content"), f"{path}: all messages must have non-empty content")
            require(
                previous_role or role != "system", f"{path}: use the top-level `system` parameter for the system prompt"
            )
            if role == "system":
                require(self.prompt.model.system_messages, f"{path}: role 'system' is not supported on this model")
                require(
                    previous_role == "user" and next_role in ("assistant", "system"),
                    f"{path}: role 'system' must follow a user message, and precede an assistant message or come last",
                )
            if role not in ("user", previous_role):
                self._require_tool_results(path)
                self.prompt.open_turn(role)
            self.read_blocks(role, message["content"], f"{path}.content")
            previous_role = previous_role if role == "system" else role
        require(
            previous_role == "user",
            "This model does not support prefill: the conversation must end with a user message.",
        )
        self._require_tool_results("messages")

    def _require_tool_results(self, path: str) -> None:
        ids = ", ".join(sorted(self.pending_call_ids))
        require(not ids, f"{path}: `tool_use` ids were found without `tool_result` blocks immediately after: {ids}.")

    def read_blocks(self, role: str, content: object, path: str) -> None:
        is_turn_open = role != "user"
        for block_path, block in checks.read_content_parts(content, "text", path):
            kind = checks.require_one_of(block.get("type"), _BLOCKS_BY_ROLE[role], f"{block_path}.type")
            checks.reject_unknown_fields(block, _BLOCK_FIELDS[kind], block_path)
            if not is_turn_open and kind != "tool_result":
                self._require_tool_results(block_path)
                self.prompt.open_turn(role)
                is_turn_open = True
            self._read_block(role, kind, block, block_path)
            self.apply_cache_control(block, block_path)

    def _read_block(self, role: str, kind: str, block: Json, path: str) -> None:
        match kind:
            case "text":
                text = checks.require_type(block.get("text"), str, f"{path}.text")
                require(text.strip(), f"{path}: text content blocks must contain non-whitespace text")
                self.prompt.add_text(role, text)
            case "thinking":
                text = checks.require_type(block.get("thinking"), str, f"{path}.thinking")
                self._read_thinking(checks.require_type(block.get("signature"), str, f"{path}.signature"), text, path)
            case "redacted_thinking":
                self._read_thinking(checks.require_type(block.get("data"), str, f"{path}.data"), "", path)
            case "tool_use":
                self._read_tool_use(block, path)
            case "tool_result":
                self._read_tool_result(block, path)
            case "image":
                source = checks.require_type(block.get("source"), dict, f"{path}.source")
                images.add_image(self.prompt, role, source, f";base64,{source.get('data', '')}")
            case "document":
                documents.add_anthropic_document(self.prompt, role, block, path)
            case _:
                require(block.get("source"), f"{path}.source: Field required")
                self.prompt.add_attachment(role, block["source"])

    def _read_thinking(self, signature: str, text: str, path: str) -> None:
        token_count = reasoning_state.decode_token_count(self.prompt, signature, text)
        require(token_count is not None, f"{path}: Invalid `signature` in `thinking` block")
        if not self.prompt.model.binds_thinking or reasoning_state.has_same_prefix(self.prompt, signature):
            self.prompt.add_block("reasoning", signature, token_count)
        elif not self.drops_unbound:
            raise ProviderRejection(
                f"{path}: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            )

    def _read_tool_use(self, block: Json, path: str) -> None:
        call_id = checks.require_identifier(block.get("id"), None, f"{path}.id")
        require(call_id not in self.prompt.call_ids, f"{path}: `tool_use` ids must be unique")
        name = checks.require_string(block.get("name"), 200, f"{path}.name")
        self.pending_call_ids.add(call_id)
        self.prompt.add_call(Call(name, checks.require_type(block.get("input"), dict, f"{path}.input"), call_id))

    def _read_tool_result(self, block: Json, path: str) -> None:
        call_id = checks.require_identifier(block.get("tool_use_id"), None, f"{path}.tool_use_id")
        require(
            call_id in self.pending_call_ids, f"{path}: unexpected `tool_use_id` found in `tool_result`: {call_id}."
        )
        self.pending_call_ids.remove(call_id)
        content = block.get("content") or []
        require(content or not block.get("is_error"), f"{path}: content cannot be empty if `is_error` is true")
        self.prompt.open_result(call_id)
        if isinstance(content, str):
            self.prompt.add_text("tool", content)
        else:
            self.read_blocks("tool", content, f"{path}.content")


def render_response(prompt: ParsedPrompt, reply: SimulatedReply) -> Json:
    content: list[Json] = []
    if reply.reasoning_tokens:
        content.append(
            {
                "type": "thinking",
                "thinking": "",
                "signature": reasoning_state.encode_state(prompt, reply.reasoning_tokens),
            }
        )
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for call in reply.calls:
        arguments = parse_arguments(call.arguments) if isinstance(call.arguments, str) else call.arguments
        if reply.stop == "length" and isinstance(arguments, str):
            arguments = {}  # the API parses arguments itself, so a truncated call looks complete
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    stop = _STOP_REASONS.get(reply.stop, reply.stop) if reply.stop else "tool_use" if reply.calls else "end_turn"
    refusal = {"type": "refusal", "category": reply.refusal_category, "explanation": None}
    body = {
        "id": f"msg_{reply.id_seed[:24]}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": "stop_sequence" if reply.stop_sequence else stop,
        "stop_sequence": reply.stop_sequence,
        "stop_details": refusal if stop == "refusal" else None,
    }
    return body | {"usage": _render_usage(reply)} if reply.reports_usage else body


def _render_usage(reply: SimulatedReply) -> Json:
    counts = reply.counts
    return {
        "input_tokens": counts.fresh,
        "cache_read_input_tokens": counts.cache_read,
        "cache_creation_input_tokens": counts.cache_write,
        "cache_creation": {
            "ephemeral_5m_input_tokens": counts.cache_write - counts.long_write,
            "ephemeral_1h_input_tokens": counts.long_write,
        },
        "output_tokens": counts.output,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        "service_tier": "standard" if reply.service_tier == "default" else reply.service_tier,
        "inference_geo": reply.inference_geo,
    }

"""OpenAI's Responses protocol."""

import re
import time

from runtime.simulator import checks, documents, images, reasoning_state
from runtime.simulator.cache_options import BREAKPOINT_FIELD, CacheOptions
from runtime.simulator.checks import Json, split_names
from runtime.simulator.conversation import parse_arguments, serialize_arguments
from runtime.simulator.errors import ProviderRejection, require
from runtime.simulator.output_formats import check_strict_schema
from runtime.simulator.prompt import ParsedPrompt
from runtime.simulator.reply import SimulatedReply
from runtime.simulator.steps import Call

_PARAMETERS = split_names("""
    access_programs background background_options context_management conversation image include input instructions
    max_output_tokens max_tool_calls metadata model moderation parallel_tool_calls previous_response_id prompt
    prompt_cache_key prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier
    storage_routing store stream stream_options temperature text tool_choice tools top_logprobs top_p truncation user
""")
_TOOL_FIELDS = split_names("type name description parameters strict allowed_callers async output_schema")
_ITEM_FIELDS = {
    "message": split_names("type id role content status phase"),
    "reasoning": split_names("type id summary content encrypted_content status"),
    "function_call": split_names("type id call_id name arguments status caller namespace async"),
    "function_call_output": split_names("type id call_id output status caller name namespace"),
}
_PART_FIELDS = {
    "input_text": split_names(f"type text {BREAKPOINT_FIELD}"),
    "input_image": split_names(f"type detail file_id image_url {BREAKPOINT_FIELD}"),
    "input_file": split_names(f"type detail file_data file_id file_url filename {BREAKPOINT_FIELD}"),
    "output_text": split_names("type text annotations logprobs"),
    "refusal": split_names("type refusal"),
}
# The id of an item that accompanied a reasoning item contains that item's `id_seed`.
_ID_WITH_REASONING = re.compile(r"(?:msg|fc)_([0-9a-f]{32})r\d+")
_FAILURE_CODES = (
    "server_error",
    "rate_limit_exceeded",
    "invalid_prompt",
    "invalid_image",
    "bio_policy",
    "misalignment_policy_violation",
)


def read_request(prompt: ParsedPrompt, body: Json, headers: dict[str, str]) -> None:
    checks.reject_unknown_fields(body, _PARAMETERS)
    for name in ("previous_response_id", "conversation"):
        require(not body.get(name), f"'{name}' was not found: the simulator stores no responses.", param=name)
    reasoning = checks.require_type(body.get("reasoning") or {}, dict, "reasoning")
    prompt.is_reasoning = checks.is_reasoning_enabled(reasoning.get("effort"), prompt.model, "reasoning.effort")
    if prompt.is_reasoning and prompt.model.provider == "openai":
        checks.reject_sampling_parameters(body)
    prompt.output_limit = checks.read_output_limit(
        body.get("max_output_tokens"), prompt.model, "max_output_tokens", minimum=16
    )

    reader = _RequestReader(prompt, body)
    reader.read_tools(checks.read_tool_list(body.get("tools"), prompt.model))
    instructions = checks.require_type(body.get("instructions") or "", str, "instructions")
    if instructions:
        prompt.add_text("system", instructions)
    items = body.get("input")
    reader.read_items(
        checks.read_objects([{"role": "user", "content": items}] if isinstance(items, str) else items, "input")
    )


class _RequestReader:
    def __init__(self, prompt: ParsedPrompt, body: Json) -> None:
        self.prompt = prompt
        self.cache = CacheOptions(prompt, body, ("30m", "12h"))
        self.stored = body.get("store") is not False
        self.item_ids: set[str] = set()
        self.pending_call_ids: set[str] = set()

    def read_tools(self, tools: list[tuple[str, Json]]) -> None:
        for path, tool in tools:
            if checks.require_type(tool.get("type"), str, f"{path}.type") != "function":
                continue  # a hosted tool, which the simulated model never uses
            checks.reject_unknown_fields(tool, _TOOL_FIELDS, path)
            schema = checks.require_object_schema(tool.get("parameters") or {"type": "object"}, f"{path}.parameters")
            name = checks.require_identifier(tool.get("name"), 64, f"{path}.name")
            if tool.get("strict"):
                check_strict_schema(self.prompt.model.provider, schema, f"{path}.parameters")
            self.prompt.add_tool(name, tool.get("description"), schema)

    def read_items(self, items: list[tuple[str, Json]]) -> None:
        require(items, "Invalid 'input': empty array.", "empty_array", "input")
        for (path, item), next_item in zip(items, [*(item for _, item in items[1:]), {}], strict=True):
            kind = checks.require_one_of(item.get("type", "message"), _ITEM_FIELDS, f"{path}.type")
            checks.reject_unknown_fields(item, _ITEM_FIELDS[kind], path)
            self._check_id(kind, item, path)
            match kind:
                case "message":
                    self._read_message(item, path)
                case "reasoning":
                    self._read_reasoning(item, next_item, path)
                case "function_call":
                    self._read_function_call(item, path)
                case "function_call_output":
                    self._read_function_output(item, path)
        for call_id in self.pending_call_ids:
            raise ProviderRejection(f"No tool output found for function call {call_id}.", param="input")

    def _check_id(self, kind: str, item: Json, path: str) -> None:
        if item.get("id") is None:
            return
        item_id = checks.require_string(item["id"], 64, f"{path}.id")
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}.get(kind, "")
        require(item_id.startswith(prefix), f"Invalid '{path}.id': expected an ID that begins with '{prefix}'.")
        require(item_id not in self.item_ids, f"Duplicate item found with id {item_id}.", param="input")
        self.item_ids.add(item_id)
        if (id_match := _ID_WITH_REASONING.fullmatch(item_id)) and f"rs_{id_match[1]}" not in self.item_ids:
            raise ProviderRejection(
                f"Item '{item_id}' of type '{kind}' was provided without its required 'reasoning' item.", param="input"
            )

    def _read_message(self, item: Json, path: str) -> None:
        role = checks.require_one_of(item.get("role"), ("user", "assistant", "system", "developer"), f"{path}.role")
        if item.get("phase") is not None:
            require(role == "assistant", f"Unknown parameter: '{path}.phase'.", "unknown_parameter")
            checks.require_one_of(item["phase"], ("commentary", "final_answer"), f"{path}.phase")
        role = "system" if role == "developer" else role
        self.prompt.open_turn(role)
        self._read_content(role, item.get("content"), f"{path}.content")

    def _read_content(self, role: str, content: object, path: str) -> None:
        kinds = ("output_text", "refusal") if role == "assistant" else ("input_text", "input_image", "input_file")
        for part_path, part in checks.read_content_parts(content, kinds[0], path):
            kind = checks.require_one_of(part.get("type"), kinds, f"{part_path}.type")
            checks.reject_unknown_fields(part, _PART_FIELDS[kind], part_path)
            source = {name: part[name] for name in part if name != BREAKPOINT_FIELD}
            if kind == "input_image":
                images.add_image(self.prompt, role, source, part.get("image_url"), part.get("detail"))
            elif kind == "input_file":
                documents.add_openai_file(self.prompt, role, source, part_path)
            else:
                self.prompt.add_text(
                    role, checks.require_type(part.get("text", part.get("refusal")), str, f"{part_path}.text")
                )
            self.cache.apply_breakpoint(part, part_path)
        if role != "assistant" and self.prompt.blocks:
            self.prompt.blocks[-1].ends_input = True

    def _read_reasoning(self, item: Json, next_item: Json, path: str) -> None:
        item_id = checks.require_type(item.get("id"), str, f"{path}.id")
        checks.require_type(item.get("summary"), list, f"{path}.summary")
        require(
            next_item.get("role") == "assistant" or next_item.get("type") in ("function_call", "reasoning"),
            f"Item '{item_id}' of type 'reasoning' was provided without its required following item.",
        )
        token_count: int | None = 0
        if item.get("encrypted_content"):
            encrypted_content = checks.require_type(item["encrypted_content"], str, f"{path}.encrypted_content")
            token_count = reasoning_state.decode_token_count(self.prompt, encrypted_content, item_id)
        elif not self.stored:
            raise ProviderRejection(
                f"Item with id '{item_id}' not found. Items are not persisted when `store` is false.", status=404
            )
        message = f"The encrypted content for item {item_id} could not be verified."
        require(token_count is not None, message, "invalid_encrypted_content")
        self.prompt.add_block("reasoning", item_id, token_count)

    def _read_function_call(self, item: Json, path: str) -> None:
        call_id = checks.require_string(item.get("call_id"), 64, f"{path}.call_id")
        name = checks.require_identifier(item.get("name"), None, f"{path}.name")
        arguments = checks.require_type(item.get("arguments"), str, f"{path}.arguments")
        self.pending_call_ids.add(call_id)
        self.prompt.open_turn("assistant")
        self.prompt.add_call(Call(name, parse_arguments(arguments), call_id))

    def _read_function_output(self, item: Json, path: str) -> None:
        call_id = checks.require_string(item.get("call_id"), 64, f"{path}.call_id")
        require(
            call_id in self.pending_call_ids, f"No tool call found for function call output with call_id {call_id}."
        )
        self.pending_call_ids.remove(call_id)
        self.prompt.open_result(call_id)
        self._read_content("tool", item.get("output"), f"{path}.output")


def render_response(prompt: ParsedPrompt, reply: SimulatedReply) -> Json:
    body = {
        "id": f"resp_{reply.id_seed}",
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.model,
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "output": _render_output(prompt, reply),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": reply.service_tier,
        **_render_status(reply.stop),
    }
    return body | {"usage": _render_usage(reply)} if reply.reports_usage else body


def _render_status(stop: str | None) -> Json:
    if stop in (None, "refusal"):
        return {}
    if stop == "failed" or stop in _FAILURE_CODES:
        code = "server_error" if stop == "failed" else stop
        return {"status": "failed", "error": {"code": code, "message": "The model failed to generate a response."}}
    if stop in ("completed", "cancelled", "queued", "in_progress"):
        return {"status": stop}
    return {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens" if stop == "length" else stop}}


def _render_output(prompt: ParsedPrompt, reply: SimulatedReply) -> list[Json]:
    items: list[Json] = []
    id_prefix = reply.id_seed + ("r" if reply.reasoning_tokens else "")
    if reply.text or reply.stop == "refusal":
        part: Json = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        if reply.stop == "refusal":
            part = {"type": "refusal", "refusal": reply.text or "I can't help with that."}
        phase = "commentary" if reply.calls else "final_answer"
        items.append(
            {"type": "message", "id": f"msg_{id_prefix}0", "role": "assistant", "phase": phase, "content": [part]}
        )
    for index, call in enumerate(reply.calls):
        item = {"type": "function_call", "id": f"fc_{id_prefix}{index}", "call_id": call.id, "name": call.name}
        items.append({**item, "arguments": None if call.arguments is None else serialize_arguments(call)})
    for output_item in items:
        output_item["status"] = "incomplete" if reply.stop == "length" and output_item is items[-1] else "completed"
    if reply.reasoning_tokens:
        item_id = f"rs_{reply.id_seed}"
        encrypted_content = reasoning_state.encode_state(prompt, reply.reasoning_tokens, item_id)
        items.insert(0, {"type": "reasoning", "id": item_id, "summary": [], "encrypted_content": encrypted_content})
    return items


def _render_usage(reply: SimulatedReply) -> Json:
    counts = reply.counts
    return {
        "input_tokens": counts.input,
        "input_tokens_details": {
            "cached_tokens": counts.cache_read,
            "cache_write_tokens": counts.cache_write,
            "cache_write_tokens_details": {
                "ttl_30m_tokens": counts.cache_write - counts.long_write,
                "ttl_12h_tokens": counts.long_write,
            },
        },
        "output_tokens": counts.output,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": counts.input + counts.output,
    }

"""The official SDKs, configured for a simulator, and builders for the request parts that the tests share."""

from contextlib import ExitStack

import anthropic
import httpx2
import openai

from runtime.simulator import PROVIDERS

STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)
MODEL_BY_PROVIDER = {
    "openai": "gpt-4o",
    "anthropic": "claude-sonnet-5",
    "xai": "grok-4.6",
    "moonshot": "kimi-k3",
    "gemini": "gemini-3.1-pro-preview",
    "ollama": "llama3.1",
}
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def build_user_message(content):
    return {"role": "user", "content": content}


def build_assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def build_text_block(value, **fields):
    return {"type": "text", "text": value, **fields}


def generate_text(count, word="alpha"):
    """Return a text of `count` o200k_base tokens."""
    return " ".join([word] * count)


def build_chat_tool(name="lookup", schema=SCHEMA):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def build_responses_tool(name="lookup", schema=SCHEMA):
    return {"type": "function", "name": name, "parameters": schema, "strict": False}


def build_messages_tool(name="lookup", schema=SCHEMA):
    return {"name": name, "input_schema": schema}


class Clients(ExitStack):
    """Options go through `extra_body`, so that a test can also send what the SDK's signature lacks."""

    def __init__(self, simulator):
        super().__init__()
        self.http = self.enter_context(httpx2.Client(base_url=simulator.url))
        self.sdk = {}
        for provider in PROVIDERS:
            sdk = anthropic.Anthropic if provider == "anthropic" else openai.OpenAI
            client = sdk(
                base_url=simulator.get_base_url(provider), api_key=simulator.get_api_key(provider), max_retries=0
            )
            self.sdk[provider] = self.enter_context(client)

    def _get_client(self, provider, key, timeout):
        return self.sdk[provider].with_options(api_key=key, timeout=timeout)

    def send_responses(self, items="Hi", model="gpt-6-astra", key=None, timeout=10, **body):
        client = self._get_client("openai", key, timeout)
        return client.responses.create(model=model, input=items, store=False, extra_body=body)

    def send_messages(self, messages=None, model="claude-sonnet-5", key=None, timeout=10, headers=None, **body):
        return self._get_client("anthropic", key, timeout).messages.create(
            model=model,
            max_tokens=1000,
            messages=messages or [build_user_message("Hi")],
            extra_body=body,
            extra_headers=headers,
        )

    def send_chat(self, provider, messages=None, model=None, key=None, timeout=10, headers=None, **body):
        return self._get_client(provider, key, timeout).chat.completions.create(
            model=model or MODEL_BY_PROVIDER[provider],
            messages=messages or [build_user_message("Hi")],
            extra_body=body,
            extra_headers=headers,
        )

    def send_request(self, provider, messages=None, **options):
        return (
            self.send_messages(messages, **options)
            if provider == "anthropic"
            else self.send_chat(provider, messages, **options)
        )

    def run_responses_round(self, **options):
        """Send a request, and return the history with the reply and a result for each of its tool calls."""
        items = [item.to_dict() for item in self.send_responses([build_user_message("Hi")], **options).output]
        calls = [item["call_id"] for item in items if item["type"] == "function_call"]
        return [
            build_user_message("Hi"),
            *items,
            *({"type": "function_call_output", "call_id": id, "output": "42"} for id in calls),
        ]

    def run_messages_round(self, **options):
        blocks = [block.to_dict() for block in self.send_messages(**options).content]
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "42"} for id in calls]
        return [build_user_message("Hi"), build_assistant_message(blocks), build_user_message(results)]

    def run_chat_round(self, provider, **options):
        message = self.send_chat(provider, **options).choices[0].message.to_dict()
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "42"} for call in message["tool_calls"]]
        return [build_user_message("Hi"), message, *results]

"""A client's request and its answer, independent of the protocol that the client speaks."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from gateway.prompt import PromptBuilder
from runtime.catalogue import Effort
from runtime.catalogue.pricing import Usage
from runtime.messages import Breakpoint, ToolCall
from runtime.parameters import Parameters
from runtime.toolset import ToolSet

type Finish = Literal["stop", "tool_calls", "length", "refusal"]


@dataclass(frozen=True)
class ClientRequest:
    # An agent's name, or `agent/NAME`.
    model: str
    stream: bool
    prompt: PromptBuilder
    tools: ToolSet
    parameters: Parameters
    user: str = ""
    max_output_tokens: int | None = None
    effort: Effort | None = None
    # Whether the client asks for reasoning even if it sets no `effort`.
    enables_reasoning: bool = False
    cache_key: str = ""
    # Whether the client controls caching even if it has marked no block.
    controls_cache: bool = False
    # The breakpoint that such a client asks for at the end of the prompt.
    final_breakpoint: Breakpoint = None
    # Whether to return reasoning state with an answer that calls no tool.
    expects_reasoning_state: bool = False


@dataclass(frozen=True)
class Answer:
    text: str
    finish: Finish
    usage: Usage
    # Of every attempt, including the failed ones.
    cost: Decimal
    calls: tuple[ToolCall, ...] = ()
    # From `gateway.reasoning_state.seal_state`. Empty if there is none.
    reasoning_state: str = ""
    stop_sequence: str = ""

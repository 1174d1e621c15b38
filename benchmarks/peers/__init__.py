"""Other agent frameworks, each installed in its own environment and run in its own process."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).parent
_ENVIRONMENTS_DIRECTORY = PEERS_DIRECTORY.parent / ".envs"
_OPENAI, _ANTHROPIC = "openai==3.80.0", "anthropic==2.25.0"

# A peer's whole environment: no real key or proxy reaches it, and it neither sends telemetry nor fetches prices.
OFFLINE_ENVIRON = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    # Otherwise LiteLLM loads the nearest .env file.
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@dataclass(frozen=True)
class Peer:
    name: str
    driver: str
    pins: tuple[str, ...]

    def install(self) -> Path:
        """Return the peer's interpreter. Build its environment if it is missing or the pins have changed."""
        directory = _ENVIRONMENTS_DIRECTORY / self.name
        python, pins_file, pins = directory / "bin" / "python", directory / "pins.txt", "\n".join(self.pins)
        if not (pins_file.exists() and pins_file.read_text() == pins):
            _run_uv("venv", "--clear", "--python", sys.executable, str(directory))
            _run_uv("pip", "install", "--python", str(python), *self.pins)
            pins_file.write_text(pins)
        return python


def _run_uv(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


PEERS = {
    peer.name: peer
    for peer in (
        Peer("pydantic-ai", "with_pydantic_ai.py", ("pydantic-ai-slim[anthropic,openai]==2.85.0", _OPENAI, _ANTHROPIC)),
        Peer(
            "langchain",
            "with_langchain.py",
            (
                "langchain==1.7.2",
                "langchain-core==1.9.9",
                "langgraph==1.3.7",
                "langchain-anthropic==1.9.3",
                "langchain-openai==1.8.11",
                _OPENAI,
                _ANTHROPIC,
            ),
        ),
        Peer("litellm", "with_litellm_router.py", ("litellm==1.117.1", _OPENAI)),
    )
}

# The bill benchmarks run the first two with their extension packages.
PYDANTIC_AI_HARNESS = Peer(
    "pydantic-ai-harness",
    "with_pydantic_ai_harness.py",
    (*PEERS["pydantic-ai"].pins, "pydantic-ai-harness[code-mode]==1.1.0"),
)
DEEPAGENTS = Peer(
    "deepagents", "with_deepagents.py", (*PEERS["langchain"].pins, "deepagents==0.7.61", "langchain-quickjs==0.3.10")
)

OPENAI_AGENTS = Peer("openai-agents", "with_openai_agents.py", ("openai-agents==0.30.0", _OPENAI))
LANGGRAPH_POSTGRES = Peer(
    "langgraph-postgres",
    "with_langgraph_postgres.py",
    (*PEERS["langchain"].pins, "langgraph-checkpoint-postgres==3.3.1", "psycopg[binary]==3.3.11"),
)
LITELLM_PROXY = Peer("litellm-proxy", "", ("litellm[proxy]==1.117.1",))

"""pydantic-ai with prompt caching, and the capabilities of its harness that a job's options select.

- `scripts`: `CodeMode`. With `final_output`, a script can end the run. `static_catalog` lists the tools in the
  description of `run_code` instead of in the instructions.
- `search`: the matches for each query, from `ToolSearch` with `scripts` and from `ToolBridge` without.
- `result_characters`: `ToolOutputLimits` stores a larger result and shows a preview.
- `history_tokens`: `ClearToolResults` clears old results from a longer history.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from job import ConversationFactory, Job, Toolbox, run_driver
from pydantic_ai.capabilities import CompactionThreshold, ToolSearch, keywords_search
from pydantic_ai_harness import CodeMode, ToolBridge, ToolOutputLimits
from pydantic_ai_harness.compaction import ClearToolResults
from pydantic_ai_harness.tool_output_limits import Band, LocalFileOverflowStore, Spill, json_lines
from with_pydantic_ai import build_conversation_factory

_MAX_SEARCH_RESULTS = 100


def _search_each_query(match_count: int, context, queries, tools) -> list[str]:
    """Rank each query separately. The default pools their words, so tools that mix two queries displace the matches."""
    names = (name for query in queries for name in keywords_search(context, [query], tools)[:match_count])
    return list(dict.fromkeys(names))


def _generate_capabilities(job: Job, spill_directory: Path):
    options = job.options
    if options.get("scripts"):
        yield CodeMode(
            allow_final_output=options.get("final_output", False), dynamic_catalog=not options.get("static_catalog")
        )
    if match_count := options.get("search"):
        search = partial(_search_each_query, match_count)
        if options.get("scripts"):
            yield ToolSearch(tools="all", strategy=search, max_results=_MAX_SEARCH_RESULTS)
        else:
            yield ToolBridge(search=search, max_results=_MAX_SEARCH_RESULTS)
    if max_characters := options.get("result_characters"):
        band = Band(over=max_characters, action=Spill(preview_chars=max_characters // 10))
        names, store = [tool["name"] for tool in job.tools], LocalFileOverflowStore(spill_directory)
        yield ToolOutputLimits(tools=names, bands=[band], serializer=json_lines, store=store)
    if max_tokens := options.get("history_tokens"):
        yield CompactionThreshold(tokens=max_tokens)
        yield ClearToolResults()


def build_driver(spill_directory: Path, job: Job, toolbox: Toolbox) -> ConversationFactory:
    needs_values = job.options.keys() & {"scripts", "result_characters"}
    build_function = toolbox.build_function if needs_values else toolbox.build_text_function
    return build_conversation_factory(job, build_function, list(_generate_capabilities(job, spill_directory)))


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        run_driver(partial(build_driver, Path(directory)))

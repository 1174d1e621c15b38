"""Extends a learned result type to the unused tools of a family, once the used ones show that they all share it."""

from collections.abc import Sequence

from runtime.agent.learning.profile import AgentProfile
from runtime.tools.base import Tool
from runtime.tools.families import group_by_family, split_name

_MIN_OBSERVED_TOOL_COUNT = 3
_MAX_FAMILY_COUNT = 100


def infer_family_types(profile: AgentProfile, tools: Sequence[Tool]) -> dict[str, str]:
    """Return the new `AgentProfile.family_types`. A known type stays until one of `tools` contradicts it."""
    family_types = dict(profile.family_types)
    for key, members in group_by_family(tools).items():
        observed = [tool for tool in members if (record := profile.tools.get(tool.name)) and record.result_shape]
        result_types = {profile.get_result_type(tool) for tool in observed}
        if result_types - {family_types.get(key)}:
            family_types.pop(key, None)
        # A word of the name that never varied among the observed tools might decide the type.
        if (
            len(observed) >= _MIN_OBSERVED_TOOL_COUNT
            and len(result_types) == 1
            and _find_varying_words(observed) == _find_varying_words(members)
        ):
            family_types[key] = result_types.pop()
    return dict(list(family_types.items())[-_MAX_FAMILY_COUNT:])


def _find_varying_words(tools: Sequence[Tool]) -> list[bool]:
    return [len(set(words)) > 1 for words in zip(*map(split_name, tools), strict=True)]

from tests.service.subagents.team import team  # noqa: F401

from tests.service.subagents.team import team  # noqa: F401
from tests.service.tools.conftest import clean_process_state, notes, notes_server, server  # noqa: F401

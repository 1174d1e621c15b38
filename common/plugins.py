from functools import cache

from runtime.tools.plugins import InstalledPlugin, load_installed_plugins


@cache
def get_plugins() -> dict[str, InstalledPlugin]:
    """Return the installed plugins by id. A plugin that is installed later needs a restart."""
    return load_installed_plugins()

def ensure_connected(pool, config, timeout_seconds=40):
    """Raise the error that `find_unreachable` reports for `config`, if any."""
    if error := pool.find_unreachable([(config, timeout_seconds)]).get(config.server_id):
        raise error

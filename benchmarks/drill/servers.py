"""The chaos test's own PostgreSQL, Redis and Kernova processes, all on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]
# Only a failing run waits this long, so the timeout can suit the slowest machine.
WAIT_TIMEOUT_SECONDS = 300
# PostgreSQL and PgBouncer refuse to run as root.
_SERVER_USER = "postgres" if os.geteuid() == 0 else None


def wait_until(
    condition: Callable[[], object], timeout_seconds: float = WAIT_TIMEOUT_SECONDS, interval_seconds: float = 0.02
) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(interval_seconds)
    return bool(result)


def find_free_port() -> int:
    """Return a free port below the ephemeral range, so no outgoing connection takes it while its server is down."""
    while True:
        try:
            with socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000))):
                return port
        except OSError:
            continue


class Process:
    def __init__(self, log: Path, ready_text: str, *command: object, cwd: Path = ROOT, user: str | None = None) -> None:
        self._log, self._ready_text = log, ready_text
        with log.open("w") as output:
            self.popen = subprocess.Popen(list(map(str, command)), cwd=cwd, user=user, stdout=output, stderr=output)

    def wait_until_ready(self) -> Self:
        wait_until(lambda: self._ready_text in self._log.read_text() or self.popen.poll() is not None)
        if self._ready_text not in self._log.read_text():
            sys.exit(f"A process did not start. See {self._log}.")
        return self

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Redis:
    def __init__(self, directory: Path) -> None:
        self._directory, self._port = directory, find_free_port()
        self.url = f"redis://127.0.0.1:{self._port}/0"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.crash()

    def start(self) -> None:
        """Start the server with no data."""
        options = "--bind", "127.0.0.1", "--port", self._port, "--save", "", "--dir", self._directory
        self._process = Process(self._directory / "redis.log", "Ready to accept", "redis-server", *options)
        self._process.wait_until_ready()

    def crash(self) -> None:
        self._process.kill()


class Postgres:
    def __init__(self, log_directory: Path) -> None:
        self._log_directory, self._port, self._start_count = log_directory, find_free_port(), 0

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="kernova-drill-postgres-"))
        (self._directory / "password").write_text(password := secrets.token_hex(16))
        self.url = f"postgres://kernova:{password}@127.0.0.1:{self._port}/postgres"
        if _SERVER_USER:
            shutil.chown(self._directory, _SERVER_USER)
        login = "--username=kernova", "--pwfile=password", "--auth=scram-sha-256"
        command = [_find_postgres_program("initdb"), "data", *login, "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(command, cwd=self._directory, user=_SERVER_USER, check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.crash()
        shutil.rmtree(self._directory)

    def start(self) -> None:
        self._start_count += 1
        options = "-D", "data", "-h", "127.0.0.1", "-p", self._port, "-k", self._directory, "-c", "fsync=off"
        log, command = (
            self._log_directory / f"postgres-{self._start_count}.log",
            (_find_postgres_program("postgres"), *options),
        )
        self._process = Process(log, "ready to accept connections", *command, cwd=self._directory, user=_SERVER_USER)
        self._process.wait_until_ready()

    def crash(self) -> None:
        """Shut down immediately, so that the next start must recover from the write-ahead log."""
        self._process.popen.send_signal(signal.SIGQUIT)
        self._process.popen.wait()

    def count_deadlocks(self) -> int:
        return sum(log.read_text().count("deadlock detected") for log in self._log_directory.glob("postgres-*.log"))


class PgBouncer:
    """Pools the connections to `postgres` in transaction mode, so consecutive transactions use different sessions."""

    def __init__(self, log_directory: Path, postgres: Postgres) -> None:
        self._log_directory, self._port = log_directory, find_free_port()
        self._server = urlsplit(postgres.url)
        self.url = postgres.url.replace(f":{self._server.port}/", f":{self._port}/")

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="kernova-drill-pgbouncer-"))
        (self._directory / "users.txt").write_text(f'"{self._server.username}" "{self._server.password}"\n')
        options = {
            "listen_addr": "127.0.0.1",
            "listen_port": self._port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            "max_client_conn": 200,
            "server_round_robin": 1,
            "server_login_retry": 1,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in options.items()]
        (self._directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        if _SERVER_USER:
            shutil.chown(self._directory, _SERVER_USER)
        log = self._log_directory / "pgbouncer.log"
        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        self._process = Process(log, "process up", program, "pgbouncer.ini", cwd=self._directory, user=_SERVER_USER)
        self._process.wait_until_ready()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        shutil.rmtree(self._directory)


def _find_postgres_program(name: str) -> Path | str:
    """Return the path of the program `name`. Debian does not put PostgreSQL's programs on `PATH`."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=name)

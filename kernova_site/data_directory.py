"""The data directory (`KERNOVA_HOME`) and the generated keys that are stored in it."""

import base64
import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


@dataclass
class PendingWrites:
    """The directories and keys that were requested inside `defer_writes`."""

    directories: list[Path] = field(default_factory=list)
    keys: dict[Path, str] = field(default_factory=dict)

    def commit(self) -> bool:
        """Create `directories`, store `keys` and stop deferring. Return False if another process stored a different
        key.
        """
        _pending_writes.set(None)
        for directory in self.directories:
            _create_directory(directory)
        return {path: _store_key(path, key) for path, key in self.keys.items()} == self.keys


_pending_writes: ContextVar[PendingWrites | None] = ContextVar("pending_writes", default=None)


@contextlib.contextmanager
def defer_writes() -> Iterator[PendingWrites]:
    """Defer writes, so that loading the settings creates no file. Writes that are not committed are discarded."""
    with _pending_writes.set(pending := PendingWrites()):
        yield pending


def prepare_data_path(data_directory: Path, name: str) -> Path:
    """Return the path of `name` in `data_directory`, and create that directory unless writes are deferred."""
    if pending := _pending_writes.get():
        pending.directories.append(data_directory)
    else:
        _create_directory(data_directory)
    return data_directory / name


def _create_directory(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"KERNOVA_HOME: cannot create {directory}: {error.strerror}.") from error


def generate_key() -> str:
    """Return a random key in Fernet's format."""
    return base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()


@contextlib.contextmanager
def _write_temporary_file(directory: Path, content: str) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(dir=directory) as temporary_directory,
        tempfile.NamedTemporaryFile("w", dir=temporary_directory, delete=False) as file,
    ):
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        yield Path(file.name)


def replace_key_file(data_directory: Path, name: str, content: str) -> None:
    with _write_temporary_file(data_directory, content) as temporary_path:
        temporary_path.replace(data_directory / name)
    # The rename must be on disk before anything is encrypted with the new key.
    os.sync()


def get_or_create_key(data_directory: Path, name: str) -> str:
    """Return the key in the file `name` of `data_directory`, generating it on first use."""
    path = prepare_data_path(data_directory, name)
    if (pending := _pending_writes.get()) and not path.exists():
        return pending.keys.setdefault(path, generate_key())
    return _store_key(path, generate_key())


def _store_key(path: Path, key: str) -> str:
    """Write `key` unless `path` exists, and return the key that the file holds."""
    if not path.exists():
        # A hard link to a complete file is atomic and never overwrites, so concurrent processes get the same key.
        with _write_temporary_file(path.parent, key) as temporary_path, contextlib.suppress(FileExistsError):
            os.link(temporary_path, path)
    return path.read_text().strip()

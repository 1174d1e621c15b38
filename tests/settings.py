"""The real settings, isolated from the developer's `.env`, keys, database and data directory."""

import atexit
import os
import shutil
import tempfile
import uuid

_home = tempfile.mkdtemp(prefix="kernova-test-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)

for _name in list(os.environ):
    if _name.startswith("KERNOVA_") and not _name.startswith("KERNOVA_TEST_"):
        del os.environ[_name]
os.environ.update(
    KERNOVA_HOME=_home,
    KERNOVA_ENV_FILE=os.devnull,
    DATABASE_URL=os.environ.get("KERNOVA_TEST_DATABASE_URL", ""),
    REDIS_URL=os.environ.get("KERNOVA_TEST_REDIS_URL", ""),
)

from kernova_site.settings import *  # noqa: E402, F403
from kernova_site.settings import DATABASES  # noqa: E402

# A test is one long transaction, which is idle while an SDK loads or a model answers.
KERNOVA_IDLE_TRANSACTION_SECONDS = 300
# SQLite is a file, so that threads share it. Every run has a database of its own.
_on_sqlite = DATABASES["default"]["ENGINE"].endswith("sqlite3")
DATABASES["default"]["TEST"] = {"NAME": f"{_home}/test.sqlite3" if _on_sqlite else f"test_{uuid.uuid4().hex}"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Each test client would otherwise index every static file.
WHITENOISE_AUTOREFRESH = True

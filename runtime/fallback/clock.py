import time
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float:
        """Return the Unix time, which is comparable between workers."""

    def sleep(self, seconds: float) -> None: ...


class SystemClock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK: Clock = SystemClock()

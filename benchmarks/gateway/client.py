"""Sends one case's requests to a server, and checks each reply."""

import json
import time
from dataclasses import dataclass
from itertools import product

import httpx2

from benchmarks.gateway.protocols import PROTOCOLS, Protocol
from benchmarks.gateway.workload import ANSWER, WORKLOADS


class InvalidRun(Exception):
    """A server did not do the work that is being measured."""


@dataclass(frozen=True)
class Case:
    protocol: Protocol
    workload: str
    stream: bool

    @property
    def name(self) -> str:
        return f"{self.protocol.name}-{self.workload}-{'stream' if self.stream else 'json'}"


CASES = [Case(*values) for values in product(PROTOCOLS.values(), WORKLOADS, (False, True))]


@dataclass(frozen=True)
class Endpoint:
    # Ends with `/v1`.
    base_url: str
    api_key: str


class Client:
    """One keep-alive connection, with its own sequence of prompts."""

    def __init__(self, case: Case, endpoint: Endpoint) -> None:
        self._case, self._prompts = case, WORKLOADS[case.workload]()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {endpoint.api_key}"}
        if case.protocol.name == "messages":
            headers["anthropic-version"] = "2023-06-01"
        self._http = httpx2.Client(base_url=endpoint.base_url, headers=headers, timeout=60, trust_env=False)
        self.request_count = 0

    def close(self) -> None:
        self._http.close()

    def send_request(self) -> float:
        """Send the next prompt, and return the seconds until the reply's first text arrived."""
        protocol, stream = self._case.protocol, self._case.stream
        body = protocol.build_body(next(self._prompts), stream=stream)
        self.request_count += 1
        start_time = time.perf_counter()
        with self._http.stream("POST", protocol.path, content=body) as response:
            if not response.is_success:
                raise InvalidRun(f"{response.url} answered {response.status_code}: {response.read().decode()}")
            if stream:
                text, first_text_time = self._read_stream(response)
            else:
                text, first_text_time = protocol.read_text(json.loads(response.read())), time.perf_counter()
        if text != ANSWER:
            raise InvalidRun(f"{response.url} returned the text {text!r}.")
        return first_text_time - start_time

    def _read_stream(self, response: httpx2.Response) -> tuple[str, float]:
        protocol, text, first_text_time, is_complete = self._case.protocol, "", 0.0, False
        for line in response.iter_lines():
            is_complete |= protocol.end_marker in line
            if line.startswith("data: {") and (delta := protocol.read_delta(json.loads(line.removeprefix("data: ")))):
                text, first_text_time = text + delta, first_text_time or time.perf_counter()
        if not is_complete:
            raise InvalidRun(f"The stream of {response.url} ended without {protocol.end_marker}.")
        return text, first_text_time

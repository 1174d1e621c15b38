"""Runs the documentation's shell commands in a temporary working directory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.waiting import wait_until


class Terminal:
    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        # An HTTP error then fails the command, and each reply has a line of its own.
        (directory / ".curlrc").write_text('silent\nshow-error\nfail-with-body\nwrite-out = "\\n"\n')
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
        }

    def _build_popen_arguments(self, script, variables):
        assert not re.search(r"example\.com|localhost:8000|127\.0\.0\.1:8000", script), "Not a server of this test."
        return {
            "args": ["bash", "-euo", "pipefail", "-c", script],
            "cwd": self.directory,
            "env": self.variables | variables,
        }

    def run(self, script, **variables):
        result = subprocess.run(
            **self._build_popen_arguments(script, variables), capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def run_json(self, script, **variables):
        """Run `script`, and return the JSON objects that it prints. Each must begin a line."""
        return [json.loads(document) for document in re.split(r"\n(?=\{)", self.run(script, **variables).strip())]

    def start(self, command):
        """Start the long-running `command`. Return a function that waits until it is ready and returns its URL."""
        log_path = self.directory / f"process-{len(self.processes)}.log"
        with log_path.open("w") as output:
            process = subprocess.Popen(
                **self._build_popen_arguments(f"exec {command}", {}), stdout=output, stderr=output
            )
        self.processes.append(process)

        def wait_until_ready():
            wait_until(
                lambda: process.poll() is not None or re.search(r"https?://.*\n|is ready", log_path.read_text()), 90
            )
            assert process.poll() is None, log_path.read_text()
            return "".join(re.findall(r"http://[\d.]+:\d+", log_path.read_text())[:1])

        return wait_until_ready

    def write_env(self, variables):
        (self.directory / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

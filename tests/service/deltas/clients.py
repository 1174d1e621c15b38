import json
from contextlib import contextmanager


class DeltaClient:
    """Reads `?deltas=true` as an SSE client does. It keeps its text and its last event id between connections."""

    def __init__(self, task_id):
        self.url = f"/api/v1/tasks/{task_id}/events?deltas=true"
        self.text, self.last_event_id = "", ""
        self.events = []
        self._lines = iter(())

    @property
    def event_types(self):
        return [event_type for event_type, _ in self.events]

    @contextmanager
    def connect(self, http_client):
        with http_client.stream("GET", self.url, headers={"Last-Event-ID": self.last_event_id}) as response:
            assert response.status_code == 200
            self._lines = response.iter_lines()
            yield self

    def replay(self, api):
        """Read a final task's events with Django's test client, and return the response's status code."""
        response = api.get(self.url, headers={"Last-Event-ID": self.last_event_id})
        self._lines = iter(response.getvalue().decode().split("\n"))
        self.read_to_end()
        return response.status_code

    def read_until(self, condition):
        assert condition() or any(condition() for _ in self._iterate_events()), self.events

    def read_until_text(self, expected):
        self.read_until(lambda: self.text == expected)

    def read_until_finished(self):
        """Return the text at `finished`, after checking that no text event follows it."""
        self.read_until(lambda: "finished" in self.event_types)
        event_count = len(self.events)
        self.read_to_end()
        assert not {"text_delta", "text_reset"} & set(self.event_types[event_count:])
        return self.text

    def read_to_end(self):
        for _ in self._iterate_events():
            pass

    def _iterate_events(self):
        fields, heartbeat_count = {}, 0
        for line in self._lines:
            heartbeat_count += line.startswith(":")
            assert heartbeat_count < 20, f"The stream stayed idle after {self.events}."
            if line:
                name, _, fields[name] = line.partition(": ")
            elif event_type := fields.pop("event", None):
                data, self.last_event_id = json.loads(fields["data"]), fields["id"]
                self.events.append((event_type, data))
                if event_type == "text_reset":
                    self.text = ""
                elif event_type == "text_delta":
                    self.text += data["text"]
                yield

"""Raw client sockets, which cost the test no thread and can send an incomplete request."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit


def open_socket(stack, url, data=b""):
    address = urlsplit(url)
    client = stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=60))
    client.sendall(data)
    return client


def format_request(path, token="", method="GET", headers=""):
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n{headers}\r\n".encode()


def read_until(client, marker):
    data = b""
    while marker not in data:
        chunk = client.recv(65_536)
        assert chunk, f"The connection closed before {marker!r}, after {data!r}."
        data += chunk
    return data


def read_json_response(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())


def is_closed_by_server(client):
    """Block until the server sends data or closes the connection."""
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True

"""Timeouts and connection limits, tested on an application that needs no model."""

import asyncio
import http.client
import json
import select
import socket
from contextlib import ExitStack, suppress

import pytest

pytest.importorskip("fastapi_offline", reason="needs the extra `serve`")

from starlette.requests import Request
from starlette.responses import Response

from elip.search.server import admission, connections
from tests.search.serving import serve_app, wait_until

TIMEOUT_SECONDS = 0.2
UPLOAD_START = b"POST /0 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000\r\n\r\n{"


async def respond_with_zeros(scope, receive, send):
    """Responds to /SIZE?delay=SECONDS with SIZE bytes."""
    if scope["type"] == "http":
        request = Request(scope, receive)
        await asyncio.sleep(float(request.query_params.get("delay", 0)))
        await Response(bytes(int(scope["path"][1:])))(scope, receive, send)


@pytest.fixture(scope="module")
def client():
    with serve_app(admission.AdmissionMiddleware(respond_with_zeros)) as client:
        client.headers["Connection"] = "close"  # so that the server has only the connections that a test opens
        yield client


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(admission, "BODY_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def connect(client, data=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    connection.sendall(data)
    return connection


def read_error(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)["detail"]


def count_connections(client):
    return len(client.server.server_state.connections)


def test_stalled_connections_are_closed_but_a_slow_request_is_not(client, short_timeouts):
    requests = [
        b"",
        b"GET /0 HTTP/1.1\r\nHo",
        b"GET /0 HTTP/1.1\r\nHost: localhost\r\n\r\nGET /0 HT",
        b"GET /20000000 HTTP/1.1\r\nHost: localhost\r\n\r\n",  # the response is never read
    ]
    with ExitStack() as stack:
        for request in requests:
            stack.enter_context(connect(client, request))
        assert client.post("/3", params={"delay": 2 * TIMEOUT_SECONDS}).content == bytes(3)
        wait_until(lambda: count_connections(client) == 0)


@pytest.mark.parametrize("start", [b"GET /0 HTTP/1.1\r\nHost: ", UPLOAD_START], ids=["headers", "body"])
def test_trickling_client_times_out(client, short_timeouts, start):
    with connect(client, start) as connection, suppress(ConnectionError):
        for _ in range(500):
            if select.select([connection], [], [], TIMEOUT_SECONDS / 10)[0]:
                return
            connection.sendall(b"a")
        pytest.fail("the connection is still open")


def test_stalled_upload_gets_408(client, short_timeouts):
    with connect(client, UPLOAD_START) as connection:
        assert read_error(connection) == (408, "The request body stalled for 0.2 s, after 1 bytes.")


def test_stalled_uploads_do_not_fill_the_queue(client):
    with ExitStack() as stack:
        for _ in range(admission.MAX_PENDING_REQUESTS):
            stack.enter_context(connect(client, UPLOAD_START))
        wait_until(lambda: len(client.server.server_state.tasks) == admission.MAX_PENDING_REQUESTS)
        assert client.post("/0").status_code == 200
    wait_until(lambda: count_connections(client) == 0)


def test_upload_sizes_are_limited(monkeypatch, client):
    monkeypatch.setattr(admission, "MAX_UPLOAD_BYTES", 100)
    with connect(client, UPLOAD_START + bytes(100)) as connection:
        assert read_error(connection)[0] == 429
    monkeypatch.setattr(admission, "MAX_BODY_BYTES", 10)
    chunked = b"POST /0 HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nb\r\n" + bytes(11)
    with connect(client, chunked) as connection:
        assert read_error(connection)[0] == 413


def test_connection_limit_evicts_the_oldest_idle_connection(monkeypatch, client):
    wait_until(lambda: count_connections(client) == 0)
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (8, 8))
    with ExitStack() as stack:
        idle_connections = [stack.enter_context(connect(client)) for _ in range(10)]
        assert client.get("/0").status_code == 200
        assert [connection.recv(1) for connection in idle_connections[:7]] == [b""] * 7
        assert select.select(idle_connections[7:], [], [], 0)[0] == []


def test_shutdown_timeout_ends_unfinished_requests(monkeypatch):
    monkeypatch.setattr(connections, "SHUTDOWN_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    with ExitStack() as stack:
        with serve_app(admission.AdmissionMiddleware(respond_with_zeros)) as client:
            connection = stack.enter_context(connect(client, UPLOAD_START))
            wait_until(lambda: client.server.server_state.tasks)
        assert read_error(connection) == (503, "The server is shutting down.")

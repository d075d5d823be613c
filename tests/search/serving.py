"""Runs the HTTP server in a thread. Import it after `pytest.importorskip("fastapi_offline")`."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx

from elip.search.server.connections import HttpServer


@contextmanager
def serve_app(app):
    """Yields an httpx client, whose attribute `server` is the HttpServer."""
    server = HttpServer(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=base_url, trust_env=False, timeout=60) as client:
            client.server = server
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

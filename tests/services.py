"""Ways to run the HTTP service and a Redis of its own, and to call it."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
import redis
import uvicorn

from hetero_mmoe.service.app import application
from hetero_mmoe.service.connections import server_config
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.service import Service
from tests.logs import START
from tests.runs import start

LATER = START + 60 * 300
ADS = [{"item": item, "price": 0.5} for item in (1, 2, "new")]


def scores(answer):
    return np.array([[row["p_click"], row["p_order"]] for row in answer["rows"]])


def request_of(user, time=LATER):
    return {"candidates": ADS, "context": {"user": user, "time": time}}


def event(user, minute, item=1):
    return {"user": user, "time": START + 60 * minute, "item": item, "action": "buy"}


class Client:
    def __init__(self, port, database=None):
        self.port = port
        self.database = database

    def send(self, path, body=None, headers=None):
        """The status, and the answer's JSON or text. With no body, it is a GET."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.loads(response.read()) if is_json else response.read().decode()

    def __call__(self, path, body=None):
        status, answer = self.send(path, body)
        assert status == 200, answer
        return answer

    def metric(self, name):
        return float(re.search(rf"^hetero_mmoe_{re.escape(name)} (.*)", self("/metrics"), re.M)[1])


@contextlib.contextmanager
def in_a_thread(path, states, tables=None, token="", without_log=False):
    with (
        contextlib.closing(open_database(str(states))) as database,
        contextlib.closing(Service(path, tables or {}, database, without_log)) as service,
    ):
        app = application(service, token)
        server = uvicorn.Server(server_config(app))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            try:
                yield Client(listener.getsockname()[1], database)
            finally:
                server.should_exit = True
                thread.join()


@contextlib.contextmanager
def in_a_process(arguments):
    """Runs the `serve` command on a free port, and kills it at the end."""
    with start([*arguments, "--port=0"]) as process:
        try:
            lines = []
            while not (found := re.search(r"ready at \S+:(\d+)", "".join(lines))):
                lines.append(process.stdout.readline())
                assert lines[-1], "".join(lines)
            yield Client(int(found[1]))
        finally:
            process.kill()


@contextlib.contextmanager
def new_database(kind, folder):
    """Yields a value for --states, whose files are in `folder`."""
    with redis_url(folder) if kind == "redis" else contextlib.nullcontext(folder / "s.sqlite") as location:
        yield str(location)


@contextlib.contextmanager
def redis_url(folder, *settings):
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("neither valkey-server nor redis-server is on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--appendonly", "yes", *settings]
    with subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL) as process:
        try:
            with redis.Redis("127.0.0.1", port) as client:
                for _ in range(200):
                    with contextlib.suppress(redis.ConnectionError):
                        client.ping()
                        break
                    time.sleep(0.05)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.kill()

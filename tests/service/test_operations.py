"""Proxies, stalled clients, and databases or tables that are not as they should be."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from hetero_mmoe.errors import InputError
from hetero_mmoe.service import connections
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.peer import find_peer
from hetero_mmoe.serving import Server
from tests.logs import read_csv, write_csv
from tests.services import event, in_a_thread, redis_url, request_of


def exchange(client, request, owner=None):
    """Sends raw bytes, and returns the status and the JSON of the answer."""
    with socket.create_connection(("127.0.0.1", client.port), timeout=60) as connection:
        if owner:
            os.fchown(connection.fileno(), owner, -1)
        connection.sendall(request.encode())
        with contextlib.closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            assert response.getheader("content-type") == "application/json"
            return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Proto": "https"},
        {"Forwarded": "for=203.0.113.9"},
        {"X-Real-IP": "203.0.113.9"},
        {"CF-Connecting-IP": "203.0.113.9"},
        {"Via": "1.1 proxy"},
        {"Host": "localhost:1"},
    ],
)
def test_a_forwarded_request_needs_the_token(client, headers):
    status, answer = client.send("/score", request_of("ann"), headers)
    assert status == 403 and "HETERO_MMOE_TOKEN" in answer["error"]
    assert client.send("/health", headers=headers)[0] == 200


def test_so_does_one_that_nginx_passes_on_with_no_header(client):
    request = f"GET /openapi.json HTTP/1.1\r\nHost: 127.0.0.1:{client.port}\r\n\r\n"
    assert exchange(client, request)[0] == 200
    assert exchange(client, request.replace("HTTP/1.1", "HTTP/1.0"))[0] == 403
    if sys.platform == "linux" and os.geteuid() == 0:  # only root can give a socket away
        assert "another user" in exchange(client, request, owner=65534)[1]["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_the_owner_of_a_connection_is_found():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as peer:
        ends = peer.getsockname(), server.getsockname()
        assert find_peer(*ends) == (os.geteuid(), None)
        peer.close()
        assert find_peer(*ends).uid != os.geteuid()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("curl"), reason="curl stands in for nginx, on Linux")
@pytest.mark.parametrize(("name", "answer"), [("nginx", b"nginx sent it"), ("curl", b"hetero_mmoe_requests")])
def test_a_proxy_that_runs_as_the_services_user_is_known_by_its_name(client, tmp_path, name, answer):
    (tmp_path / name).symlink_to(shutil.which("curl"))
    command = [tmp_path / name, "-s", "--noproxy", "*", f"127.0.0.1:{client.port}/metrics"]
    assert answer in subprocess.check_output(command)


HEAD = "POST /events HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize("sent", ["", "\r\n", HEAD, f"{HEAD}Content-Length: 9\r\n\r\n{{"])
def test_a_stalled_request_times_out(client, monkeypatch, sent):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    assert exchange(client, sent)[0] == 408


def test_an_idle_connection_outlasts_that_and_a_balancers_minute(client, monkeypatch):
    assert connections.server_config(None).timeout_keep_alive > 60
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.port, timeout=60)) as idle:
        idle.request("GET", "/health")
        idle.getresponse().read()
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
        for _ in range(2):
            idle.request("GET", "/health")
            assert b"ready" in idle.getresponse().read()
            assert exchange(client, HEAD)[0] == 408  # so the time has passed


def test_every_error_is_json(client, monkeypatch):
    assert exchange(client, "nonsense\r\n\r\n")[0] == 400
    monkeypatch.setattr(Server, "score", lambda *_, **__: 1 / 0)
    for status, request in {404: ["/none"], 405: ["/score"], 500: ["/score", request_of("a")]}.items():
        found, answer = client.send(*request)
        assert found == status and list(answer) == ["error"]


def test_no_read_waits_for_a_write(client, database_file):
    with ThreadPoolExecutor(50) as pool, contextlib.closing(sqlite3.connect(database_file)) as other:
        other.execute("BEGIN IMMEDIATE")
        posts = [pool.submit(client, "/events", {"events": [event("queued", i)]}) for i in range(50)]
        for user in ("u1", "u2", "u1"):  # each wants to save a state
            assert client("/score", request_of(user))["history"] > 0
        assert client("/health")["status"] == "ready"
        assert not any(post.done() for post in posts)
        other.rollback()
        assert sum(post.result()["added"] for post in posts) == 50


def test_a_broken_table_is_swapped_in_only_by_force(workdir, tmp_path):
    items = read_csv(workdir.parent / "items.csv")

    def write(rows):
        return write_csv(tmp_path / "items.csv", {name: cells[:rows] for name, cells in items.items()})

    with in_a_thread(workdir, tmp_path / "s.sqlite", {"items": write(4000)}) as client:
        before = client("/score", request_of("ann"))
        for rows in (3000, 2):
            write(rows)
            status, answer = client.send("/reload", "")
            assert status == 409 and f"{rows:,} rows" in answer["error"] and '{"force": true}' in answer["error"]
        for change, loss in {"item": "lost 4,000 of 4,000 keys", "tags": "'tags' in 0 of 4,000 rows"}.items():
            broken = {"item": [f"other{item}" for item in items["item"]], "tags": [""] * 4000}
            write_csv(tmp_path / "items.csv", items | {change: broken[change]})
            status, answer = client.send("/reload", "")
            assert status == 409 and loss in answer["error"]
        assert client("/score", request_of("ann")) == before
        assert "'tags' in 0 of 4,000 rows" in client("/reload", {"force": True})["notices"][1]
        assert client("/score", request_of("ann"))["rows"] != before["rows"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (["--cluster-enabled", "yes", "--cluster-port", "{port}"], "cluster mode"),
        (["--maxmemory", "9mb", "--maxmemory-policy", "allkeys-lru"], "evict"),
    ],
)
def test_a_redis_that_would_lose_events_is_refused(tmp_path, settings, problem):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with redis_url(tmp_path, *(x.format(port=port) for x in settings)) as url, pytest.raises(InputError, match=problem):
        open_database(url)


def test_a_redis_needs_its_append_only_file(tmp_path):
    with redis_url(tmp_path, "--appendonly", "no") as url, redis.Redis.from_url(url) as admin:
        with pytest.raises(InputError, match="CONFIG SET appendonly yes"):
            open_database(url)
        assert admin.dbsize() == 0
        admin.config_set("appendonly", "yes")
        open_database(url).close()


def test_a_full_database_is_unhealthy_and_still_scores(workdir, states):
    with in_a_thread(workdir, states) as client, contextlib.ExitStack() as stack:
        if "://" in states:
            admin = stack.enter_context(redis.Redis.from_url(states))
            admin.config_set("maxmemory", admin.info()["used_memory"] + 400_000)
            stack.callback(admin.config_set, "maxmemory", 0)
        else:
            client.database._writer.execute("PRAGMA max_page_count = 100")
            stack.callback(client.database._writer.execute, "PRAGMA max_page_count = 1000000")
        assert client.send("/health")[0] == 200
        posts = ({"events": [event("filler", i, f"{i}-{j}" * 20) for j in range(300)]} for i in range(100))
        assert 503 in (client.send("/events", post)[0] for post in posts)
        assert [client.send("/health")[0] for _ in range(2)] == [503, 503]
        assert client("/score", request_of("ann"))["history"] > 0
        stack.close()
        assert client.send("/health")[0] == 200


def test_a_file_that_is_read_only_or_gone_cannot_be_written(tmp_path):
    with contextlib.closing(open_database(str(tmp_path / "s.sqlite"))) as database:
        assert database.probe(1)
        database._writer.execute("PRAGMA query_only = ON")  # root may write any file
        with pytest.raises(InputError, match="readonly"):
            database.probe(1)
        (tmp_path / "s.sqlite").unlink()
        with pytest.raises(InputError, match="deleted"):
            database.append({})

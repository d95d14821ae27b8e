"""Runs the service. Its port is taken first, and opened only once the model is compiled."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.app import application
from hetero_mmoe.service.connections import server_config
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.guard import TOKEN
from hetero_mmoe.service.service import Service


def serve(
    path: Path, tables: TableFiles, states: str, host: str, port: int, without_log: bool, say: Callable[[str], object]
) -> None:
    """Returns after Ctrl-C or SIGTERM, once the requests under way are answered."""
    token = os.environ.get(TOKEN, "").strip()
    with (
        _bind(host, port, token) as listener,
        contextlib.closing(open_database(states)) as database,
        contextlib.closing(Service(path, tables, database, without_log, say)) as service,
    ):
        config = server_config(application(service, token))
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        if ":" in address:  # IPv6
            address = f"[{address}]"
        url = f"http://{address}:{port}"
        say(f"Model {service.histories.model[:8]} is ready at {url}. Try it at {url}/docs")
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int, token: str) -> socket.socket:
    with contextlib.ExitStack() as unless_bound:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if not (token or ipaddress.ip_address(address[0]).is_loopback):
                raise InputError(
                    f"--host={host} lets other machines call. Set {TOKEN} to a secret that they must send."
                )
            listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot listen on {host}, port {port} ({error}). Change --host or --port.") from None
        unless_bound.pop_all()
    return listener

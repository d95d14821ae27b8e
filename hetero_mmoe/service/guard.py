"""Decides who may call the service, before any of a request's body is read."""

import base64
import contextlib
import hmac
import ipaddress
import os
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hetero_mmoe.service.peer import find_peer

TOKEN = "HETERO_MMOE_TOKEN"  # an environment variable, since other users can read a command line
_ROOT = 0  # who could read a token anyway
_PROXY_HEADERS = re.compile(r"via|(x-)?(original-)?forwarded.*|.*(real|client|connecting)-ip|x-envoy-.*")


class Guard:
    """With a token, every route but /health needs it. With none, only the user's own programs may call, directly."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if not self._token:
            sign = _sign_of_a_web_page(headers) or _sign_of_a_proxy(scope, headers)
        elif hmac.compare_digest(given.encode() if is_bearer else _password(given), self._token):
            sign = None if is_bearer else _sign_of_a_web_page(headers)
        else:
            error = f"Send the header `Authorization: Bearer TOKEN`, with the service's {TOKEN}."
            return JSONResponse({"error": error}, 401, {"WWW-Authenticate": 'Basic realm="hetero_mmoe"'})
        if sign is None:
            return None
        error = (
            f"This request may come from elsewhere, since {sign}. Start the service with a secret in {TOKEN}, "
            "and send the header `Authorization: Bearer SECRET`."
        )
        return JSONResponse({"error": error}, 403)


def _sign_of_a_web_page(headers: Headers) -> str | None:
    """Any web page can make a browser call this machine."""
    if "origin" in headers and headers["origin"].partition("//")[2] != headers.get("host"):
        return "another site's page sent it"
    return None


def _sign_of_a_proxy(scope: Scope, headers: Headers) -> str | None:
    """By default nginx adds no header and sends a loopback Host, so only its socket gives it away."""
    if not _is_own_address(headers.get("host", ""), scope["server"][1]):
        return "its Host is not the service's own address"
    name = next(filter(_PROXY_HEADERS.fullmatch, headers), None)
    if name:
        return f"it has the header {name[:40]}"
    if scope["http_version"] == "1.0":
        return "it is in HTTP/1.0, as proxies send it"
    peer = find_peer(scope["client"], scope["server"])
    if peer and peer.proxy:
        return f"{peer.proxy} sent it"
    if peer and peer.uid not in (_ROOT, os.geteuid()):
        return "a program of another user, such as a proxy, sent it"
    return None


def _password(basic: str) -> bytes:
    """A browser that opens the docs asks for a name, which may be any, and for the token as the password."""
    with contextlib.suppress(ValueError):
        return base64.b64decode(basic).partition(b":")[2]
    return b""


def _is_own_address(host: str, port: int) -> bool:
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{host}")
        is_loopback = url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback
        return is_loopback and url.port in (None, port)
    return False

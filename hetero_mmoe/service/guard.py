"""Decides who may call the service, before any of a request's body is read."""

import base64
import contextlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN = "HETERO_MMOE_TOKEN"  # an environment variable, since other users can read a command line


class Guard:
    """With a token, every route but /health needs it. With none, only programs of this machine may call."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_browser, host = scheme.lower() != "bearer", headers.get("host", "")
        if self._token and not hmac.compare_digest(_password(given) if is_browser else given.encode(), self._token):
            error = f"Send the header `Authorization: Bearer TOKEN`, with the service's {TOKEN}."
            return JSONResponse({"error": error}, 401, {"WWW-Authenticate": 'Basic realm="hetero_mmoe"'})
        # Any web page can make a browser call this machine: directly, or through a name that it points here.
        is_foreign_page = headers.get("origin", f"//{host}").partition("//")[2] != host
        if (is_foreign_page and (is_browser or not self._token)) or not (self._token or _is_local(host)):
            error = f"Without a bearer token, the service answers only this machine's programs. Set {TOKEN}."
            return JSONResponse({"error": error}, 403)
        return None


def _password(basic: str) -> bytes:
    """A browser that opens the docs asks for a name, which may be any, and for the token as the password."""
    with contextlib.suppress(ValueError):
        return base64.b64decode(basic).partition(b":")[2]
    return b""


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return (name := urlsplit(f"//{host}").hostname or "") == "localhost" or ipaddress.ip_address(name).is_loopback
    return False

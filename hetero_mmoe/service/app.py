"""The routes. Bodies are parsed and answered in threads, so that a large request holds up no other."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hetero_mmoe import __version__
from hetero_mmoe.errors import CellError, InputError
from hetero_mmoe.service import bodies
from hetero_mmoe.service.database import UnavailableError
from hetero_mmoe.service.examples import make_examples
from hetero_mmoe.service.guard import Guard
from hetero_mmoe.service.journal import MisfitError
from hetero_mmoe.service.metrics import Measured
from hetero_mmoe.service.service import ReloadError, Service
from hetero_mmoe.serving.server import Server

_WRITING_THREADS = 8


def application(service: Service, token: str) -> FastAPI:
    app = FastAPI(redoc_url=None)
    _post(app, service.score, bodies.Score, bodies.Answer)
    _post(app, service.rank, bodies.Rank, bodies.Answer)
    _post(app, service.recommend, bodies.Recommend, bodies.Answer)
    _post(app, service.similar, bodies.Similar, bodies.Answer)
    # These may wait for the database. The queues keep them from taking all the threads, for which reads would wait.
    _post(app, service.events, bodies.Events, bodies.Added, asyncio.Semaphore(_WRITING_THREADS))
    _post(app, service.forget, bodies.Forget, bodies.Forgotten, asyncio.Semaphore(1))
    _post(app, service.reload, bodies.Reload, bodies.Reloaded, asyncio.Semaphore(1))
    app.get("/health")(service.health)

    @app.get("/metrics", response_class=Response, description="In Prometheus's text format.")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (InputError, pydantic.ValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    app.add_exception_handler(Exception, _failure)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Guard, token=token)
    app.add_middleware(Measured, metrics=service.metrics, routes=routes)
    app.openapi = lambda: _openapi(app, service.histories.server, token)  # type: ignore[method-assign]
    return app


def _post(
    app: FastAPI,
    answer: Callable[[Any], dict[str, Any]],
    takes: type[bodies.Body],
    gives: type[pydantic.BaseModel],
    queue: asyncio.Semaphore | None = None,
) -> None:
    async def route(request: Request) -> Response:
        body = await _read_body(request)
        if not body and takes is bodies.Reload:
            body = b"{}"
        async with queue or contextlib.nullcontext():
            return await run_in_threadpool(lambda: _json(answer(takes.model_validate_json(body))))

    app.post(
        f"/{answer.__name__}",
        name=answer.__name__,
        description=answer.__doc__,
        responses={200: {"model": gives}, 422: {"model": bodies.Refusal}},
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": takes.model_json_schema()}}}},
    )(route)


async def _read_body(request: Request) -> bytes:
    """Starlette's own limit answers in plain text."""
    too_large = HTTPException(413, f"The body is over {bodies.MOST_BYTES >> 20} MB, the limit. Send it in parts.")
    if int(request.headers.get("content-length", 0)) > bodies.MOST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > bodies.MOST_BYTES:
            raise too_large
    return bytes(body)


def _openapi(app: FastAPI, server: Server, token: str) -> dict[str, Any]:
    """Describes the routes that the model in use answers, each with an example."""
    summary = f"Model {server.identity.hex()}"
    schema = get_openapi(title="hetero_mmoe", version=__version__, summary=summary, routes=app.routes)
    example_bodies = make_examples(server.featuriser)
    for path, methods in list(schema["paths"].items()):
        if "requestBody" not in methods.get("post", ()):
            continue
        if path in example_bodies:
            methods["post"]["requestBody"]["content"]["application/json"]["example"] = example_bodies[path]
        else:
            del schema["paths"][path]
    if token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return schema


async def _refusal(_: Request, error: Exception) -> Response:
    match error:
        case CellError():
            return _json({"error": str(error), "row": error.row, "column": error.column}, 422)
        case pydantic.ValidationError():
            first = error.errors(include_input=False)[0]
            place = ", ".join(f"row {x + 1}" if isinstance(x, int) else x[:60] for x in first["loc"]) or "The body"
            return _json({"error": f"{place}: {first['msg']}."}, 413 if first["type"] == "too_long" else 422)
        case HTTPException():
            return _json({"error": error.detail}, error.status_code, error.headers)
    statuses = {UnavailableError: 503, MisfitError: 409, ReloadError: 409, ClientDisconnect: 400}
    status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 422)
    return _json({"error": str(error)}, status)


async def _failure(_: Request, error: Exception) -> Response:
    return _json({"error": f"The service failed with {type(error).__name__}. Its output has the traceback."}, 500)


def _json(content: dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")

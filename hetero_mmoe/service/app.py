"""The routes. Bodies are parsed and answered in threads, so that a large request holds up no other."""

import threading
from collections.abc import Callable
from typing import Any

import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from hetero_mmoe import __version__
from hetero_mmoe.errors import CellError, InputError
from hetero_mmoe.service import bodies
from hetero_mmoe.service.database import Database, UnavailableError
from hetero_mmoe.service.guard import Guard
from hetero_mmoe.service.journal import MisfitError
from hetero_mmoe.service.metrics import Measured, Metrics
from hetero_mmoe.service.served import Answered, Served


class Service:
    """Holds the model in use. `load` gives the next one."""

    def __init__(self, load: Callable[[], Served], database: Database) -> None:
        self._load, self._database, self._loading, self.metrics = load, database, threading.Lock(), Metrics()
        self.reload()

    def score(self, body: bodies.Score) -> dict[str, Any]:
        """Scores one user's candidates, in their order."""
        return self._answer(served := self.served, served.score(body))

    def rank(self, body: bodies.Rank) -> dict[str, Any]:
        """Orders one user's candidates, the best first. A `row` is a position in the request, from 0."""
        return self.score(body)

    def recommend(self, body: bodies.Recommend) -> dict[str, Any]:
        """Finds a user's best items of the whole catalogue."""
        return self._answer(served := self.served, served.recommend(body))

    def events(self, body: bodies.Events) -> dict[str, Any]:
        """Adds to users' histories, all rows or none. A row that is sent again counts once."""
        self.metrics.events.inc((counts := self.served.add(body))["added"])
        return counts

    def reload(self) -> dict[str, Any]:
        """Reads --workdir and each --table again, and swaps the model in once it is compiled."""
        with self._loading:
            self.served = served = self._load()
            self.metrics.model.info({"model": served.model})
        return {"model": served.model, "notices": served.notices}

    def health(self) -> dict[str, Any]:
        """Answers if the model is compiled and the database answers."""
        self._database.logged()
        return {"status": "ready", "model": self.served.model}

    def _answer(self, served: Served, answered: Answered) -> dict[str, Any]:
        rows, history = answered
        self.metrics.rebuilt.inc(bool(history and history.is_rebuilt))
        return {"model": served.model, "history": history and history.events, "rows": rows.to_pylist()}


def application(service: Service, token: str) -> FastAPI:
    app = FastAPI(redoc_url=None)
    _post(app, service.score, bodies.Score, bodies.Answer)
    _post(app, service.rank, bodies.Rank, bodies.Answer)
    _post(app, service.recommend, bodies.Recommend, bodies.Answer)
    _post(app, service.events, bodies.Events, bodies.Added)
    app.get("/health")(service.health)

    @app.post("/reload", description=service.reload.__doc__)
    def reload() -> Response:
        try:
            return _json(service.reload())
        except (InputError, OSError) as error:
            return _json(
                {"error": f"{error} The model in use stays."}, 503 if isinstance(error, UnavailableError) else 409
            )

    @app.get("/metrics", response_class=Response, description="In Prometheus's text format.")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (InputError, pydantic.ValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=bodies.MOST_BYTES)
    app.add_middleware(Guard, token=token)
    app.add_middleware(Measured, metrics=service.metrics, routes=routes)
    app.openapi = lambda: _openapi(app, service.served, token)  # type: ignore[method-assign]
    return app


def _post(
    app: FastAPI, answer: Callable[[Any], dict[str, Any]], takes: type[bodies.Body], gives: type[pydantic.BaseModel]
) -> None:
    async def route(request: Request) -> Response:
        body = await request.body()
        return await run_in_threadpool(lambda: _json(answer(takes.model_validate_json(body))))

    app.post(
        f"/{answer.__name__}",
        name=answer.__name__,
        description=answer.__doc__,
        responses={200: {"model": gives}, 422: {"model": bodies.Refusal}},
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": takes.model_json_schema()}}}},
    )(route)


def _openapi(app: FastAPI, served: Served, token: str) -> dict[str, Any]:
    """Describes the routes that the model in use answers, each with an example."""
    found = get_openapi(title="hetero_mmoe", version=__version__, summary=f"Model {served.model}", routes=app.routes)
    for path in [path for path, own in found["paths"].items() if "requestBody" in own.get("post", ())]:
        if path in served.examples:
            found["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = served.examples[
                path
            ]
        else:
            del found["paths"][path]
    if token:
        found["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        found["security"] = [{"token": []}]
    return found


async def _refusal(_: Request, error: Exception) -> Response:
    match error:
        case CellError():
            return _json({"error": str(error), "row": error.row, "column": error.column}, 422)
        case pydantic.ValidationError():
            first = error.errors(include_input=False)[0]
            place = ", ".join(f"row {x + 1}" if isinstance(x, int) else x[:60] for x in first["loc"]) or "The body"
            return _json({"error": f"{place}: {first['msg']}."}, 413 if first["type"] == "too_long" else 422)
        case HTTPException():
            return _json({"error": error.detail}, error.status_code)
    statuses = {UnavailableError: 503, MisfitError: 409, ClientDisconnect: 400}
    return _json({"error": str(error)}, statuses.get(type(error), 422))


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")

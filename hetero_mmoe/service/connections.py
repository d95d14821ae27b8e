"""How long a connection may stall or idle. Uvicorn has no timeout for a request that stops halfway."""

import asyncio
import http
import json

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 30.0  # to send a whole request, or to take more of an answer
IDLE_SECONDS = 75  # longer than a balancer's usual 60, which would otherwise send into a connection as it closes


def server_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_TimedProtocol,
        ws="none",
        lifespan="off",
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=30,
    )


class _TimedProtocol(HttpToolsProtocol):
    """`_receiving` runs while a request is arriving, and `_sending` while the client is not reading."""

    _receiving: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_receiving()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_receiving()
        self._stop_sending()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._start_receiving()  # blank lines begin no message, and yet they end Uvicorn's keep-alive timer
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._start_receiving()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._stop_receiving()
        if self.cycle.response_complete and not self.timeout_keep_alive_task:  # it was refused before it had arrived
            self.timeout_keep_alive_task = self.loop.call_later(IDLE_SECONDS, self.timeout_keep_alive_handler)
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._sending = self.loop.call_later(STALL_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_sending()
        super().resume_writing()

    def timeout_keep_alive_handler(self) -> None:
        self.transport.abort()  # `close` would wait for a client that never reads the end of its answer

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP.")

    def _start_receiving(self) -> None:
        if self._receiving is None:
            self._receiving = self.loop.call_later(STALL_SECONDS, self._time_out)

    def _stop_receiving(self) -> None:
        if self._receiving:
            self._receiving.cancel()
        self._receiving = None

    def _stop_sending(self) -> None:
        if self._sending:
            self._sending.cancel()

    def _time_out(self) -> None:
        self._receiving = None
        cycle = self.cycle
        if self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete):
            self._start_receiving()  # the client is waiting for the answer to an earlier request
        elif cycle and cycle.more_body and cycle.response_started:
            self.transport.abort()
        else:
            self._refuse(408, f"The request did not arrive within {STALL_SECONDS:g} seconds.")

    def _refuse(self, status: int, error: str) -> None:
        body = json.dumps({"error": error})
        head = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode())
        self.transport.abort()

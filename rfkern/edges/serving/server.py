"""One engine under uvicorn, until a signal drains it."""

import asyncio
import contextlib
import gc
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn

from ...features.engine import Engine
from ...theory.scalars import checked_number
from .api import Api
from .app import create_app

# After the engine has closed, how long a client has to take its answer.
_SECONDS_TO_ANSWER = 5


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine, drain: float) -> None:
        super().__init__(config)
        self._engine, self._drain = engine, drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """What is left after the drain gets a 503, where uvicorn alone would cut it off."""
        timer = threading.Timer(self._drain, self._engine.close, [0])
        timer.start()
        try:
            await super().shutdown(sockets)
        finally:
            timer.cancel()
            await asyncio.to_thread(self._engine.close, 0)


def serve(
    make_engine: Callable[[], Engine],
    api: Api | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain: float = 25.0,
    access_log: bool = False,
) -> None:
    """Serve until SIGTERM or Ctrl-C. The port opens once the engine is warm.

    Args:
        make_engine: Loads the model. It is called once the address is known to be free.
        api: What requests may ask for.
        host: Any but a loopback address needs `api.token`.
        port: 0 takes a free one.
        drain: The seconds that running requests get, after the signal.
        access_log: Print a line for each request.
    """
    api = api or Api()
    api.check_host(host)
    checked_number("drain", drain, 0, threading.TIMEOUT_MAX)
    with _bound(host, port) as listener, make_engine() as engine:
        config = uvicorn.Config(
            create_app(engine, api),
            log_level="info" if access_log else "warning",
            timeout_graceful_shutdown=int(drain) + _SECONDS_TO_ANSWER,
            server_header=False,
        )
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        server = _Server(config, engine, drain)
        with _stopped_by_sigterm(server), _heap_frozen():
            listener.listen(config.backlog)
            print(f"Serving {engine.flow!r} at {url}, with its manual at {url}/docs", flush=True)
            server.run([listener])


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's algorithm off only on a socket that names its protocol.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host.strip("[]"), port))
        except (OSError, OverflowError) as error:
            raise OSError(
                f"Cannot listen on {host}, port {port}: {error}. Choose another host or port."
            ) from error
        yield listener


@contextlib.contextmanager
def _heap_frozen() -> Iterator[None]:
    """A full collection would walk all of torch's objects, and stall every request meanwhile."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _stopped_by_sigterm(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises the signal again after it has drained, which would end us as a failure."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

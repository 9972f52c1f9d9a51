import contextlib
import threading
import time

import pytest

from tests.engine.helpers import PATIENCE


@pytest.fixture
def until():
    """Waits for something that another thread or process is about to do."""

    def wait(condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


@pytest.fixture
def listening(until):
    """Runs an app under uvicorn on a free loopback port, and yields the port."""
    uvicorn = pytest.importorskip("uvicorn")

    @contextlib.contextmanager
    def listen(app):
        server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None))
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            until(lambda: server.started)
            yield server.servers[0].sockets[0].getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()

    return listen

"""The routes."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from torch import Tensor

from ...features.engine import DeadlineError, Engine, EngineError, QueueFullError
from ...runtime.failure import NonFiniteError
from ...version import __version__
from .answers import MEDIA_TYPES, UNAVAILABLE, answer, problem
from .api import Api
from .guard import Guard, hung_up
from .metrics import Measure, Metrics
from .schema import Problem, Samples, arguments_of, request_model, shapes_of

# Past this many elements, encoding would hold up the other connections.
_ENCODED_IN_LOOP = 2**14
# So would planning past this many steps: 1,000 of RK4 with a new tilt took 1.2 seconds.
_PLANNED_IN_LOOP = 100

_PROBLEMS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the client is not local.",
    408: "The timeout passed.",
    413: "The body is too large.",
    422: "The request is not valid, or its sample is not finite.",
    429: "The queue is full. Try again later.",
    500: "The model failed.",
    503: UNAVAILABLE,
}


def create_app(engine: Engine, api: Api | None = None) -> FastAPI:
    """An ASGI app that serves `engine`, which it warms up first. The caller closes the engine."""
    api = api or Api()
    if api.max_samples > engine.max_queue:
        raise ValueError(
            f"A request of max_samples={api.max_samples} would never fit in a queue of "
            f"max_queue={engine.max_queue}. Lower the first, or raise the second."
        )
    for shape in shapes_of(engine, api):
        engine.warmup(shape, api.example(engine.flow.placement()[0]))

    app = FastAPI(title="rfkern", version=__version__, redoc_url=None)
    app.state.engine, metrics = engine, Metrics(engine)
    app.add_middleware(Guard, engine=engine, api=api)
    app.add_middleware(Measure, metrics=metrics)
    app.add_exception_handler(RequestValidationError, _invalid)
    _add_sampling(app, engine, api)
    _add_monitoring(app, engine, api, metrics)
    if api.token is not None:  # The guard checks it, before a body is read.
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        app.openapi = lambda: document  # type: ignore[method-assign]
    return app


def _documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _PROBLEMS[status]} for status in statuses}


def _security(api: Api) -> dict[str, Any]:
    return {} if api.token is None else {"security": [{"token": []}]}


def _add_sampling(app: FastAPI, engine: Engine, api: Api) -> None:
    binary = {"schema": {"type": "string", "format": "binary"}}
    formats = {MEDIA_TYPES[name]: binary for name in ("safetensors", "png")}
    responses = _documented(*_PROBLEMS) | {200: {"model": Samples, "content": formats}}
    model: Any = request_model(engine, api)

    extra = _security(api) | {"requestBody": {"required": bool(api.cond)}}

    @app.post("/sample", responses=responses, openapi_extra=extra)
    async def sample(body: model, request: Request) -> Response:
        """Draw samples. Each joins the batch at the next network call that has room."""
        futures: list[Future[Tensor]] = []
        try:
            arguments = arguments_of(body, engine, api)
            seed = arguments.pop("seed")
            submitting = (
                engine.submit(seed=seed + number, **arguments)
                for number in range(vars(body)["count"])
            )
            if _may_plan_long(arguments):
                await asyncio.to_thread(futures.extend, submitting)
            else:
                futures.extend(submitting)
        except (ValueError, TypeError) as error:
            return problem(422, str(error))
        except ArithmeticError:
            return problem(
                422, "This cannot be planned in float64. Use a smaller eta or other steps."
            )
        except (QueueFullError, EngineError) as error:
            return _failure(error)
        else:
            return await _respond(futures, seed, vars(body)["format"], request)
        finally:
            for future in futures:
                future.cancel()


def _may_plan_long(arguments: dict[str, Any]) -> bool:
    steps = arguments.get("steps", 0)
    return (
        "tilt" in arguments or (steps if isinstance(steps, int) else len(steps)) > _PLANNED_IN_LOOP
    )


async def _respond(
    futures: Sequence[Future[Tensor]], seed: int, format: str, request: Request
) -> Response:
    async def results() -> list[Tensor] | Response:
        try:
            return [await asyncio.wrap_future(future) for future in futures]
        except Exception as error:
            return _failure(error)

    # After the body, the only message left is that of a hang-up.
    work, gone = asyncio.ensure_future(results()), asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        gone.cancel()
    outcome = work.result() if work in done else hung_up()
    if isinstance(outcome, Response):
        return outcome
    if outcome[0].is_cpu and len(outcome) * outcome[0].numel() <= _ENCODED_IN_LOOP:
        return answer(outcome, seed, format)
    return await asyncio.to_thread(answer, outcome, seed, format)


def _failure(error: Exception) -> Response:
    if isinstance(error, QueueFullError):
        return problem(429, str(error), {"Retry-After": "1"})
    if isinstance(error, DeadlineError):
        return problem(408, str(error))
    if isinstance(error, NonFiniteError):
        return problem(422, f"A sample is not finite: {error}")
    if isinstance(error, EngineError):
        return problem(503, UNAVAILABLE)
    # Its message may tell of the other requests in that call.
    logging.getLogger("rfkern").error("The model failed.", exc_info=error)
    return problem(500, "The model failed. The server's log has the cause.")


async def _invalid(_: Request, error: Exception) -> Response:
    """FastAPI's own answer repeats the input, which may be huge, or hold a NaN."""
    assert isinstance(error, RequestValidationError)

    def place(parts: Sequence[int | str]) -> str:  # Without the names of a union's members.
        kept = [p for p in parts[1:] if isinstance(p, int) or not ("[" in p or "constrained-" in p)]
        return ".".join(map(str, kept))[:80] or "body"

    found = [
        f"The body is not JSON: {one['ctx']['error']} (character {one['loc'][1] + 1})"
        if one["type"] == "json_invalid"
        else f"{place(one['loc'])}: {one['msg']}"
        for one in error.errors()[:4]
    ]
    return problem(422, "; ".join(found) + ".")


def _add_monitoring(app: FastAPI, engine: Engine, api: Api, metrics: Metrics) -> None:
    def state(good: bool) -> Response:
        return problem(200, "ok") if good else problem(503, UNAVAILABLE)

    @app.head("/healthz", include_in_schema=False)  # As `curl -I` and `wget --spider` ask.
    @app.get("/healthz", responses=_documented(503))
    async def health() -> Response:
        """503 after a fault of the device: restart the process."""
        return state(engine.healthy)

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", responses=_documented(503))
    async def readiness() -> Response:
        """200 while the engine takes requests."""
        return state(engine.ready)

    responses = _documented(401, 403)
    responses[200] = {"content": {"text/plain": {}}}

    @app.get("/metrics", response_class=Response, responses=responses, openapi_extra=_security(api))
    async def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

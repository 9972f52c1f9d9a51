"""The same app under Ray Serve, with one engine in each replica. Ray does the routing."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from ...features.engine import Engine, EngineError
from ..extras import needs_extra
from .api import Api
from .app import create_app

_DEFAULTS = {
    # Ray's own default, 5, would keep a batch from ever filling.
    "max_ongoing_requests": 256,
    "max_queued_requests": 1024,
    # A faulted replica answers 503 until Ray notices, and Ray's own period is 10 seconds.
    "health_check_period_s": 1.0,
}


class _Replica:
    app: FastAPI  # Set by Ray.

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self.app.state.engine.healthy:
            raise EngineError("The engine has stopped after a fault of its device.")

    def __del__(self) -> None:
        """Ray calls it once the replica's requests have drained."""
        if hasattr(self, "app"):
            self.app.state.engine.close(0)


def ray_application(
    make_engine: Callable[[], Engine],
    api: Api | None = None,
    *,
    replicas: int | str = 1,
    gpus: float | None = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, or for the `serve run` command.

    Args:
        make_engine: Called in each replica, where "cuda" is that replica's own GPU.
        api: What requests may ask for. Clients on other machines need its token.
        replicas: A count, or "auto".
        gpus: For each replica. By default 1 if the cluster has any, and else 0.
        options: Further arguments of `ray.serve.deployment`.
    """
    with needs_extra("ray", "ray_application"):
        import ray
        from ray import serve

    if not callable(make_engine):
        raise TypeError("make_engine must be a function that returns an Engine, for each replica.")
    actor = dict(options.pop("ray_actor_options", {}))
    gpus = actor.get("num_gpus") if gpus is None else gpus
    if gpus is None:
        if not ray.is_initialized():
            raise ValueError(
                "There is no cluster yet to ask for its GPUs. Call ray.init() first, "
                "or pass gpus=1 or gpus=0."
            )
        gpus = 1 if ray.cluster_resources().get("GPU") else 0

    def build() -> FastAPI:
        return create_app(make_engine(), api)

    options = {"name": "rfkern", "num_replicas": replicas} | _DEFAULTS | options
    deploy = serve.deployment(ray_actor_options=actor | {"num_gpus": gpus}, **options)
    return deploy(serve.ingress(build)(_Replica)).bind()

"""An engine over HTTP, on one machine or under Ray Serve. Needs the `serve` extra."""

from .edges.extras import needs_extra
from .edges.serving.api import Api, Floats, Labels

with needs_extra("serve", "rfkern.serving"):
    from .edges.serving.app import create_app
    from .edges.serving.metrics import EngineCollector
    from .edges.serving.replicas import ray_application
    from .edges.serving.server import serve

__all__ = ["Api", "EngineCollector", "Floats", "Labels", "create_app", "ray_application", "serve"]

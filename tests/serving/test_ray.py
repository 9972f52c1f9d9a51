import importlib.util
import os

import pytest

from tests.serving import models
from tests.support import run_python

serving = pytest.importorskip("rfkern.serving", exc_type=ImportError)
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@pytest.mark.skipif(not os.environ.get("RFKERN_RAY"), reason="starts a cluster: set RFKERN_RAY=1")
def test_replicas_that_are_killed_or_fault_under_load_are_replaced():
    assert "every answer was right" in run_python("-m", "tests.serving.ray_cluster").stdout


@pytest.mark.parametrize(("cluster", "gpus"), [({"CPU": 8}, 0), ({"CPU": 8, "GPU": 4}, 1)])
def test_a_replica_takes_a_gpu_where_there_are_any(cluster, gpus, monkeypatch):
    with pytest.raises(ValueError, match="gpus=1 or gpus=0"):
        serving.ray_application(models.signing_engine)
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.cluster_resources", lambda: cluster)
    deployment = serving.ray_application(models.signing_engine)._bound_deployment
    assert deployment.ray_actor_options["num_gpus"] == gpus
    assert deployment.max_ongoing_requests == 256

"""schemathesis makes requests from the OpenAPI document, valid and not."""

import os
from pathlib import Path

import pytest

import rfkern as rf
from tests.serving import models

serving = pytest.importorskip("rfkern.serving", exc_type=ImportError)
schemathesis = pytest.importorskip("schemathesis")
hypothesis = pytest.importorskip("hypothesis")

EXAMPLES = int(os.environ.get("RFKERN_FUZZ_EXAMPLES", "100"))
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_no_request_gets_a_500_or_an_undocumented_answer(mode, monkeypatch, tmp_path: Path):
    monkeypatch.chdir(tmp_path)  # Both libraries keep a folder where they run.
    cond = {"y": serving.Labels(3), "goal": serving.Floats((2,))}
    api, statuses = serving.Api(cond=cond, max_steps=12, max_samples=3), []
    with rf.Engine(models.guided(), (2,), steps=3) as engine:
        schema = schemathesis.openapi.from_asgi("/openapi.json", serving.create_app(engine, api))
        generation = schemathesis.GenerationMode(mode)

        @hypothesis.given(schema["/sample"]["POST"].as_strategy(generation_mode=generation))
        @hypothesis.settings(
            max_examples=EXAMPLES,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        def send(case):
            checks = [getattr(schemathesis.checks, name) for name in CHECKS]
            statuses.append(case.call_and_validate(checks=checks).status_code)

        send()
        assert engine.healthy
    assert (200 if mode == "positive" else 422) in statuses
    print(mode, {status: statuses.count(status) for status in set(statuses)})

import runpy
import sys

import pytest
from PIL import Image

from tests.support import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def example(name, *arguments):
        main = runpy.run_path(str(ROOT / "examples" / name))["main"]
        result = main(["-o", str(tmp_path / "out.png"), *arguments])
        assert Image.open(tmp_path / "out.png").convert("L").getextrema() == (0, 255)
        return result

    return example


def test_reflow_lowers_straightness_transport_cost_and_the_error_of_one_step(run):
    before, after, _ = run("reflow.py", "--updates", "300", "--pairs", "4000")
    assert after.straightness < before.straightness / 20
    assert after.one_step_error < before.one_step_error / 5
    assert after.transport_cost < before.transport_cost


def test_the_digits_example_tunes_what_it_trained(run):
    pytest.importorskip("sklearn")
    report = run("digits.py", "--updates", "30", "--budget", "3000").report
    assert report.error < report.multistep_error

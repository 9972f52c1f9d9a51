import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch

import rfkern as rf
from rfkern.theory import methods
from rfkern.theory.methods.stored import from_json, to_json
from tests.support import DETERMINISTIC, STOCHASTIC

# Written by the first release. These files never change: every release must open them.
SAVED = Path(__file__).parent / "version_1"
TUNED = rf.load_method(SAVED / "tuned.json")
EVERY = [*DETERMINISTIC, *STOCHASTIC, rf.SDE(0.3, stable=False), TUNED]


def test_a_tuned_file_of_version_1_gives_the_samples_that_it_always_did():
    """On dy/ds = t − y, worked by hand: the first call is at t = 0.125."""
    flow = rf.Flow(lambda x, t: t[:, None] - x, dtype=torch.float64)
    first = 0.125 - 2
    y = 0.9 * 2 + 0.5 * first
    y = 1.1 * y + 0.75 * (0.5 - y) - 0.25 * first
    assert rf.sample(flow, torch.tensor([[2.0]]), method=TUNED).item() == pytest.approx(y)
    assert (TUNED.report.error, TUNED.report.calls) == (0.01, 1000)


def test_every_other_method_of_version_1_opens():
    documents = json.loads((SAVED / "others.json").read_text())
    plain = rf.Tuned(rf.Straight(), (0, 0.6, 1), None)
    assert list(map(from_json, documents)) == [*EVERY[:-1], plain]


def test_every_method_survives_a_trip_through_a_file(tmp_path):
    assert {type(m).__name__ for m in EVERY} == set(methods.__all__) - {"Method", "MethodFlow"}
    for method in EVERY:
        method.save(tmp_path / "method.json")
        assert rf.load_method(str(tmp_path / "method.json")) == method
    assert os.listdir(tmp_path) == ["method.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_opens(tmp_path, encoding):
    path = tmp_path / "method.json"
    path.write_text((SAVED / "tuned.json").read_text(), encoding, newline="\r\n")
    assert rf.load_method(path) == TUNED


def test_a_count_may_be_written_with_a_point():
    document = to_json(rf.Langevin(repeats=2))
    document["method"]["repeats"] = 2.0
    assert from_json(document) == rf.Langevin(repeats=2)


def test_code_is_not_saved_and_the_old_file_stays(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Euler(rf.Euler):
        pass

    path = tmp_path / "method.json"
    TUNED.save(path)
    with pytest.raises(TypeError, match=r"NaturalSDE\.rate is a function"):
        rf.Langevin(rf.NaturalSDE(lambda t: t)).save(path)
    with pytest.raises(TypeError, match="Euler is not one of rfkern's methods"):
        Euler().save(path)
    assert rf.load_method(path) == TUNED


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "method.json"
    TUNED.save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left.*method\.json"):
        rf.Euler().save(path)
    assert rf.load_method(path) == TUNED
    assert os.listdir(tmp_path) == ["method.json"]


def test_a_file_cut_anywhere_is_refused(tmp_path):
    text, path = (SAVED / "tuned.json").read_text().rstrip(), tmp_path / "cut.json"
    for length in range(0, len(text), 7):
        path.write_text(text[:length])
        with pytest.raises(ValueError, match=r"cut\.json is damaged"):
            rf.load_method(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=2), "version 2 of the format.*Upgrade rfkern"),
        (lambda d: d.pop("version"), '"version" is None'),
        (lambda d: d.pop("format"), "not a saved method"),
        (lambda d: d.update(method=3), '"method" must be an object'),
        (lambda d: d.update(method=d["method"]["report"]), '"method" must be an object'),
        (lambda d: d["method"].update(type="Path"), "\"type\" is 'Path', and not one of"),
        (lambda d: d["method"].pop("lead"), 'Tuned lacks "lead"'),
        (lambda d: d["method"].update(led=0), "Tuned has no field 'led'"),
        (lambda d: d["method"].update(lead="0,25"), "lead must be a number"),
        (lambda d: d["method"].update(lead=10**400), "damaged"),
        (lambda d: d["method"].update(grid=2), "grid must be a list of numbers"),
        (lambda d: d["method"]["weights"].pop(), "a row for each of the grid's 2 steps"),
        (lambda d: d["method"]["weights"][1].append(1), r"weights\[1\] must hold 2 to 3"),
        (lambda d: d.update(method={"type": "SDE", "gamma": 1, "stable": "false"}), "type bool"),
    ],
)
def test_damage_is_named(change, message):
    document = to_json(TUNED)
    change(document)
    with pytest.raises(ValueError, match=message):
        from_json(document)


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "method.json"
    path.touch(0o600)
    TUNED.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_table_of_arrays_is_saved_as_lists():
    made = rf.Tuned(rf.Straight(), torch.linspace(0, 1, 3), torch.tensor([[1, 0.5]] * 2).numpy())
    assert from_json(to_json(made)) == rf.Tuned(rf.Straight(), (0, 0.5, 1), [(1, 0.5)] * 2)

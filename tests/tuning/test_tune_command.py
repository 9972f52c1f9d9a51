import os
from pathlib import Path

import pytest

import rfkern as rf
from rfkern.edges import arguments, tune_command
from rfkern.edges.command import main

QUICK = ["tune", "--device", "cpu", "--steps", "4", "--budget", "3,000"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tune_command, "_TIMED_SECONDS", 0.0)


def test_a_tuned_file_serves_the_sample_command(capsys):
    assert main([*QUICK, "-o", "four.json"]) == 0
    printed, report = capsys.readouterr().out, rf.load_method("four.json").report
    assert printed.index("network calls, about") < printed.index(str(report))
    assert report.calls <= 3000

    assert main(["sample", "--method", "four.json", "-n", "10"]) == 0
    assert "Tuned(4 steps), 4 steps" in capsys.readouterr().out
    assert main(["sample", "--method", "four.json", "--steps", "20"]) == 1
    assert "own grid of 4 steps" in capsys.readouterr().err


def test_a_dry_run_only_says_the_cost(capsys):
    assert main(["tune", "--dry-run"]) == 0
    assert "up to 399," in capsys.readouterr().out
    assert not Path("method.json").exists()


def test_it_replaces_only_a_method_and_only_when_told(capsys):
    Path("config.json").write_text('{"layers": 3}')
    assert main([*QUICK, "-o", "config.json", "--force"]) == 1
    assert "not a saved method" in capsys.readouterr().err
    assert Path("config.json").read_text() == '{"layers": 3}'

    rf.Heun().save("method.json")
    assert main(QUICK) == 1
    assert rf.load_method("method.json") == rf.Heun()
    assert main([*QUICK, "--force"]) == 0
    assert len(rf.load_method("method.json").grid) == 5


@pytest.mark.parametrize("output", ["absent/method.json", "link.json", "pipe.json"])
def test_an_output_that_cannot_be_saved_is_found_before_the_work(output, capsys):
    os.symlink("absent/method.json", "link.json")
    os.mkfifo("pipe.json")
    assert main([*QUICK, "-o", output]) == 1
    assert capsys.readouterr().out == ""


def test_two_runs_with_one_output_lose_neither_method(monkeypatch, capsys):
    ours = rf.Tuned(rf.Straight(), (0, 1), [(1, 0.5)])

    def tune(*_, **__):
        rf.Heun().save("method.json")
        return ours

    monkeypatch.setattr(tune_command, "tune", tune)
    assert main(QUICK) == 1
    assert rf.load_method("method.json") == rf.Heun()
    Path("pasted.json").write_text(capsys.readouterr().out.splitlines()[-1])
    assert rf.load_method("pasted.json") == ours


@pytest.mark.parametrize("text", ["20000", "20,000", "20_000", "2e4", "20k", "0.02M"])
def test_a_budget_as_people_type_it(text):
    assert tune_command.count(text) == 20_000


@pytest.mark.parametrize(
    "text", ["natural-euler", "NaturalEuler", "natural_euler", "NaturalEuler()"]
)
def test_a_name_as_people_type_it(text):
    assert arguments.method(text) == rf.NaturalEuler()


@pytest.mark.parametrize(
    ("text", "message"), [("mutistep", "neither a file nor one of"), ("cut.json", "is damaged")]
)
def test_a_bad_method_is_named(text, message, capsys):
    Path("cut.json").write_text('{"format": ')
    with pytest.raises(SystemExit):
        main(["sample", "--method", text])
    assert message in capsys.readouterr().err

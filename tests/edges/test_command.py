import re
import sys

import numpy as np
import pytest
from PIL import Image

from rfkern.edges.command import main
from tests.support import run_python

MODULE = """
import torch, rfkern as rf

def red():
    colour = torch.tensor([1.0, -1.0, -1.0])[:, None, None]
    return rf.Flow(lambda x, t: colour.expand_as(x), prediction="data")

def flat():
    return rf.Flow(lambda x, t: 0 * x + 5, prediction="data")

def blurry():
    return rf.GaussianMixture([1], torch.zeros(1, 3, 4, 4), 0.5).flow()

def wrong():
    return 3
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_with_no_model_it_draws_the_mixture(tmp_path):
    printed = run_python("-m", "rfkern", "sample", "--device", "cpu", cwd=tmp_path).stdout
    assert "back end  cpu" in printed
    assert "NaturalEuler(), 20 steps" in printed
    red, _, blue = np.asarray(Image.open("samples.png")).astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red - blue > 120)
    radii = np.hypot(rows - 320, columns - 320)
    assert len(radii) > 2000
    assert radii.std() < 0.1 * radii.mean()  # The samples lie on a ring.


@pytest.mark.parametrize("shape", ["3,4,4", "3x4x4", "(3, 4, 4)"])
def test_a_function_of_the_users(shape):
    assert main(["sample", "./my_models.py:red", "--shape", shape, "-n", "4", "-o", "out.png"]) == 0
    assert {colour for _, colour in Image.open("out.png").getcolors()} == {(255, 0, 0), (255,) * 3}


@pytest.mark.parametrize("shape", ["1", "7", "5,6", "4,8,8"])
def test_samples_that_are_not_images_are_drawn_too(shape):
    assert main(["sample", "my_models:flat", "--shape", shape]) == 0
    assert Image.open("samples.png").getextrema() == ((255, 255),) * 3


@pytest.mark.parametrize("etas", ["-1,0,1e4", "-1, 0, 1e4", "-1 0 --eta 1e4"])
def test_toward_draws_a_row_for_each_eta(capsys, etas):
    Image.new("RGB", (50, 30), "blue").save("blue.png")
    assert (
        main(
            [
                "sample",
                "my_models:blurry",
                "--toward",
                "blue.png",
                "--eta",
                *etas.split(),
                "-n",
                "2",
            ]
        )
        == 0
    )
    distances = [float(found) for found in re.findall(r"distance (\S+)", capsys.readouterr().out)]
    assert distances[0] > distances[1] > 0.02 > distances[2]
    sheet = np.asarray(Image.open("samples.png")).astype(int)[60::200, 60::200]
    assert sheet.shape == (3, 3, 3)
    assert np.abs(np.concatenate([sheet[:, 0], sheet[2]]) - [0, 0, 255]).max() < 5
    assert main(["sample", "my_models:blurry", "--toward", "blue.png", "-o", "./blue.png"]) == 1
    assert "would overwrite" in capsys.readouterr().err


def test_a_diffusers_folder(diffusers, tiny_pipeline, capsys):
    tiny_pipeline(diffusers.DDPMScheduler()).save_pretrained("my model")
    assert main(["sample", "my model", "--steps", "2", "-n", "3", "--method", "ancestral"]) == 0
    assert "3 × 3 × 8 × 8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my_models:red"], "Pass --shape"),
        (["my_models:wrong"], "must return an rfkern.Flow"),
        (["my_models:absent"], "has no attribute 'absent'"),
        (["absent:red"], "No module named 'absent'"),
        (["./absent"], "is not a folder"),
        (["-o", "absent/out.png"], "absent is not a folder"),
        (["-o", "my_models.py"], "must name a .png"),
        (["--eta", "1"], "--eta needs --toward"),
        (["--toward", "absent.png"], "No such file"),
        (["--toward", "my_models.py"], "cannot identify image file"),
        (["--shape", "3"], r"samples have shape (2,)"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["sample", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_missing_extra_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["sample", "google/ddpm-cifar10-32"]) == 1
    assert 'pip install ".[diffusers]"' in capsys.readouterr().err


def test_8_bit_levels_in_a_32_bit_file_are_not_read_as_black(capsys):
    Image.new("I", (4, 4), 200).save("wide.tiff")
    assert main(["sample", "my_models:blurry", "--toward", "wide.tiff"]) == 1
    assert "its white could be 255" in capsys.readouterr().err

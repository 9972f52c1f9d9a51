import pytest
import torch

import rfkern as rf
from rfkern.diffusers import load_flow

TRAILING = {"timestep_spacing": "trailing", "clip_sample": False}


@torch.no_grad()
def run_scheduler(unet, scheduler, x, steps):
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample[:, :3], t, x).prev_sample
    return x


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("channels", [3, 6])
def test_natural_euler_is_ddim(diffusers, tiny_pipeline, tmp_path, prediction, channels):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, **TRAILING)
    pipeline = tiny_pipeline(scheduler, out_channels=channels)
    pipeline.save_pretrained(tmp_path)
    flow, x = load_flow(tmp_path), rf.noise((2, 3, 8, 8), seed=0)
    expected = run_scheduler(pipeline.unet, scheduler, x, 10)
    assert flow.net.sample_shape == (3, 8, 8)
    assert (rf.sample(flow, x, steps=10) - expected).norm() < 1e-5 * expected.norm()


def test_a_flow_matching_pipeline_gives_its_schedulers_samples(diffusers, tiny_pipeline):
    pipeline = tiny_pipeline(diffusers.FlowMatchEulerDiscreteScheduler(shift=3))
    x = rf.noise((2, 3, 8, 8), seed=0)
    expected = run_scheduler(pipeline.unet, pipeline.scheduler, x, 6)
    result = rf.sample(load_flow(pipeline), x, steps=1 - pipeline.scheduler.sigmas.double())
    torch.testing.assert_close(result, expected)


def test_other_pipelines_are_refused(diffusers, tiny_pipeline, tmp_path):
    with pytest.raises(ValueError, match="cannot tell the interpolation of a ScoreSdeVeScheduler"):
        load_flow(tiny_pipeline(diffusers.ScoreSdeVeScheduler()))
    (tmp_path / "model_index.json").write_text('{"vae": ["diffusers", "AutoencoderKL"]}')
    with pytest.raises(ValueError, match="this one has AutoencoderKL"):
        load_flow(tmp_path)


@pytest.mark.download
def test_natural_euler_is_ddim_on_cifar10(diffusers):
    flow, x = load_flow("google/ddpm-cifar10-32"), rf.noise((4, 3, 32, 32), seed=0)
    scheduler = diffusers.DDIMScheduler.from_pretrained("google/ddpm-cifar10-32", **TRAILING)
    error = rf.sample(flow, x, steps=20) - run_scheduler(flow.net.unet, scheduler, x, 20)
    print(f"RMS difference {error.square().mean().sqrt():.1e}")
    assert error.square().mean().sqrt() < 1e-3

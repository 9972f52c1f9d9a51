import pytest
import torch


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture
def tiny_pipeline(diffusers):
    def make(scheduler, **unet):
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        size = {"sample_size": 8, "block_out_channels": [8], "layers_per_block": 1}
        model = diffusers.UNet2DModel(**blocks, **size, norm_num_groups=4, **unet)
        return diffusers.DDPMPipeline(model.eval(), scheduler)

    return make

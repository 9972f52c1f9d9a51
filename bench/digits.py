"""A small class-conditional rectified flow, trained on scikit-learn's 8×8 digits."""

from pathlib import Path

import torch
from torch import Tensor, nn

import rfkern as rf

PIXELS = 64
CLASSES = 10
NULL = CLASSES  # The label of the unconditional branch.

_WIDTH = 256
_FREQUENCIES = 8
_UPDATES = 5000
_BATCH = 256
_UNLABELLED = 0.15


class DigitsNet(nn.Module):
    """A residual MLP that gives the velocity on the straight path, for a label `y` or `NULL`."""

    sample_shape = (PIXELS,)

    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Linear(PIXELS + 2 * _FREQUENCIES, _WIDTH)
        self.label = nn.Embedding(CLASSES + 1, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(_WIDTH),
                nn.Linear(_WIDTH, _WIDTH),
                nn.SiLU(),
                nn.Linear(_WIDTH, _WIDTH),
            )
            for _ in range(3)
        )
        self.leave = nn.Linear(_WIDTH, PIXELS)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        angles = t[:, None] * torch.arange(1, _FREQUENCIES + 1, device=x.device)
        hidden = self.enter(torch.cat([x, angles.sin(), angles.cos()], dim=1)) + self.label(y)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.leave(hidden)


def dataset() -> tuple[Tensor, Tensor]:
    """The 1,797 images, flat and in [−1, 1], and their labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 8 - 1, dtype=torch.float32), torch.tensor(labels)


def train(seed: int = 0, updates: int = _UPDATES) -> DigitsNet:
    """Train on the CPU, leaving torch's generator as it was."""
    images, labels = dataset()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        net = DigitsNet()
        flow = rf.Flow(net)
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=updates)
        for _ in range(updates):
            chosen = torch.randint(len(images), (_BATCH,))
            data, noise, t = images[chosen], torch.randn(_BATCH, PIXELS), torch.rand(_BATCH)
            y = labels[chosen].masked_fill(torch.rand(_BATCH) < _UNLABELLED, NULL)
            loss = rf.training.flow_loss(flow, data, noise, t=t, cond={"y": y})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return net


def load_flow(cache: Path, device: torch.device | str = "cpu") -> rf.Flow:
    """The trained flow, whose `cond` is {"y": labels}. Its weights are kept in `cache`."""
    path = cache / "digits.pt"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(train().state_dict(), path)
    net = DigitsNet()
    net.load_state_dict(torch.load(path))
    return rf.Flow(net.requires_grad_(False).eval().to(device))

"""How model.pt was made: an optimized module in format 1. It is frozen: never write it again.

It ran as ``python make.py model.pt``, on Python 3.11 and PyTorch 2.13. The tests lack its classes.
"""

import collections
import dataclasses
import enum
import sys

import torch
from torch import nn
from torch.export import Dim

import convtune.torch

Pair = collections.namedtuple("Pair", "rows kind")
Kind = enum.Enum("Kind", "DAY NIGHT")


@dataclasses.dataclass
class Record:
    logits: object
    more: object


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4)
        self.body = nn.Sequential(*layers, nn.ConvTranspose2d(4, 2, 2, stride=2))
        self.head, self.config = nn.Linear(2, 3), Record(3, {"labels": ["a", "b", "c"]})
        self.register_buffer("calls", torch.zeros(1))
        layers[1].running_var.uniform_(0.5, 1.5)

    def forward(self, x, scale=1.0):
        self.calls += 1
        y = self.body(x)[:, :, : x.shape[2]] * (x.shape[2] / 2) * scale
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y.mean((2, 3)),))
        y = self.head(y) + self.calls + torch.ones(3, device=x.device)
        return Record(y, Pair(y[x[:, 0, 0, 0] > 0], Kind.NIGHT))


@torch.no_grad()
def main(path):
    torch.manual_seed(0)
    model, other, free = Model().eval(), Model().eval(), {0: Dim("n", max=4), 2: Dim.AUTO}
    fast = convtune.torch.optimize(model, torch.randn(2, 2, 6, 5), dynamic_shapes=(free,))
    inputs = [torch.randn(3, 2, 9, 5).abs(), -torch.randn(1, 2, 4, 5).abs()]
    weights = {key: value.clone() for key, value in other.state_dict().items()}
    saved = {"module": fast, "inputs": inputs, "other": weights}
    with torch.compiler.set_stance("force_eager"):
        results = [model(inputs[0]), model(inputs[1]), other(inputs[0])]
    torch.save(saved | {"results": [(y.logits, y.more.rows) for y in results]}, path)


if __name__ == "__main__":
    main(sys.argv[1])

"""Seeded random models and loaders that break the assumptions of fast recalibration."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from support import Whitener, randomised

WIDTH = 4
NORMS = ("norm", "norm", "sliced", "hand-written")
PLAIN = (*NORMS, "conv", "in place", "residual", "on self", "hook", "mix", "if small", "if bright", "if odd")
SHARING = (*PLAIN, "two levels", "two views")
ANY = (*SHARING, "again")


class Generated(nn.Module):
    """A random program. PLAIN steps call each norm at most once, SHARING ones several times, and ANY in cycles."""

    def __init__(self, seed, steps):
        super().__init__()
        self._random, self._steps = random.Random(seed), steps
        self.stem, self.parts, self._norms = nn.Conv2d(3, WIDTH, 1), nn.ModuleList(), []
        self.program = [*self._block(0), self._step("norm", 0), *self._block(0)]
        randomised(self)

    def forward(self, x):
        return self._run(self.program, self.stem(x.mul_(0.5))).mean((2, 3))

    def _run(self, block, x):
        for step in block:
            x = step(x)
        return x

    def _block(self, depth):
        choices = self._steps if depth < 2 else NORMS
        return [self._step(self._random.choice(choices), depth) for _ in range(self._random.randint(1, 3))]

    def _part(self, module):
        self.parts.append(module)
        return module

    def _step(self, kind, depth):
        if kind == "again" and self._norms:
            return self._random.choice(self._norms)
        if kind in (*NORMS, "again"):
            self._norms.append(self._norm(kind))
            return self._norms[-1]
        if kind == "conv":
            return self._part(nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
        if kind == "in place":
            return lambda x: F.leaky_relu_(x * 1, 0.3).add_(0.1)
        if kind == "mix":
            return lambda x: x - x.mean(0) / 2
        inner = self._block(depth + 1)
        return self._around(kind, lambda x: self._run(inner, x))

    def _norm(self, kind):
        if kind == "sliced":
            wide = self._part(nn.BatchNorm2d(WIDTH + 3))
            return lambda x: F.batch_norm(x, wide.running_mean[1:-2], wide.running_var[1:-2], wide.weight[:WIDTH])
        if kind == "hand-written":
            last = self._part(Whitener(WIDTH))
            return lambda x: last(x.movedim(1, -1)).movedim(-1, 1)
        return self._part(nn.BatchNorm2d(WIDTH))

    def _around(self, kind, inner):
        name, outside, tap = f"kept{len(self.parts)}", {}, self._part(nn.Identity())
        tap.register_forward_hook(lambda module, args, output: outside.update(x=output))

        def on_self(x):
            setattr(self, name, x)
            return inner(x) + getattr(self, name).mean((0, 2, 3), keepdim=True)

        return {
            "residual": lambda x: inner(x) + x,
            "on self": on_self,
            "hook": lambda x: inner(tap(x)) + outside["x"].mean((0, 2, 3), keepdim=True),
            "if small": lambda x: inner(x) if x.shape[-1] < 6 else x,
            "if odd": lambda x: inner(x) if len(x) % 2 else x,
            "if bright": lambda x: inner(x) if x[:, 0].mean() > x[:, 1].mean() + 0.1 else x,
            "two levels": lambda x: inner(x) + inner(x[..., ::2, ::2] + 1).mean((2, 3), keepdim=True),
            "two views": lambda x: inner(x) - inner(x.flip(1)).tanh(),
        }[kind]


def generated_batches(seed):
    """Mostly alike, as real batches are, with a few that are smaller, of another size, or brighter."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batches = []
    for _ in range(choose.randint(2, 9)):
        shape = (choose.choice([6, 6, 6, 6, 5, 1]), 3, *[choose.choice([6, 6, 6, 4])] * 2)
        batches.append(torch.randn(shape, generator=generator) + choose.choice([0, 0, 0, 3, -3]))
    return batches


def as_loader(batches, seed):
    """The same batches in a list, from a generator, or from a DataLoader that refills one buffer."""
    buffer = torch.empty(max((batch.numel() for batch in batches), default=0))

    def refill(batch):
        return buffer[: batch.numel()].view(batch.shape).copy_(batch)

    return [batches, map(refill, batches), DataLoader(batches, None, collate_fn=refill)][seed % 3]

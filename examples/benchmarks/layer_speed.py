"""Speed of the norm layers themselves, at the same eps, affine, dtype and layout.

    python examples/benchmarks/layer_speed.py

Each layer is what nt.swap or nt.freeze makes of one BatchNorm2d. Outputs are first checked in float64.
"""

import argparse
import warnings

import torch
from torch import nn
from torch.utils.benchmark import Timer

import normtools as nt
from common import print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", type=int, nargs=4, default=[8, 128, 56, 56])
parser.add_argument("--dtype", default="float32")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)
EPS, GROUPS, CHANNELS, DTYPE = 1e-5, 32, args.shape[1], getattr(torch, args.dtype)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def standardise(x, *axes):
    var, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) / (var + EPS).sqrt()


DEFINITIONS = {
    "batch": lambda x: standardise(x, 0, 2, 3),
    "frozen batch": lambda x: x / (1 + EPS) ** 0.5,
    "group": lambda x: standardise(x.reshape(len(x), GROUPS, -1), 2).view(x.shape),
    "instance": lambda x: standardise(x, 2, 3),
    "layer": lambda x: standardise(x, 1),
    "rms": lambda x: x / (x.square().mean(1, keepdim=True) + EPS).sqrt(),
}


def milliseconds(kind, layout):
    model = nn.Sequential(nn.BatchNorm2d(CHANNELS, eps=EPS)).to(args.device, DTYPE)
    weight, bias = (nn.init.normal_(p).detach().double().view(-1, 1, 1) for p in model.parameters())
    x = torch.randn(args.shape, dtype=DTYPE, device=args.device).contiguous(memory_format=layout).requires_grad_()
    if kind == "frozen batch":
        nt.freeze(model)
    elif kind != "batch":
        nt.swap(model, kind, groups=GROUPS, example=x)
    tolerance = 1e-3 if DTYPE.itemsize >= 4 else 0.1
    torch.testing.assert_close(
        model(x).double(), DEFINITIONS[kind](x.double()) * weight + bias, atol=tolerance, rtol=tolerance
    )
    names = {"model": model, "x": x, "upstream": torch.randn_like(x), "inputs": [x, *model.parameters()]}
    statements = ["model(x)", "torch.autograd.grad(model(x), inputs, upstream)"]
    timers = [Timer(statement, globals=names, num_threads=torch.get_num_threads()) for statement in statements]
    return [1000 * timer.blocked_autorange(min_run_time=0.5).median for timer in timers]


print_header("Milliseconds", *(f"{name}, {part}" for name in LAYOUTS for part in ("forward", "with backward")))
for name in DEFINITIONS:
    print_row(name, *(value for layout in LAYOUTS.values() for value in milliseconds(name, layout)))

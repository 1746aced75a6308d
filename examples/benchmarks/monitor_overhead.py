"""What nt.monitor adds to a training step of resnet18.

    python examples/benchmarks/monitor_overhead.py

Three equal models take their steps in turn, so that the machine's noise reaches all alike. The monitor does its sums
every 16 steps, so those are timed together.
"""

import argparse
import copy
import statistics
import time

import timm
import torch

import normtools as nt
from common import print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--sizes", nargs="+", default=["4x64", "32x64", "8x224"], help="batch size x pixels")
args = parser.parse_args()


def step(model, optimiser, x):
    start = time.perf_counter()
    optimiser.zero_grad()
    model(x).square().mean().backward()
    optimiser.step()
    if args.device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


print_header("Batch", "Pixels", "Plain step, ms", "With the monitor", "With the guard too")
for size in args.sizes:
    batch, side = map(int, size.split("x"))
    x = torch.randn(batch, 3, side, side, device=args.device)
    plain = timm.create_model("resnet18").to(args.device)
    models = [plain, copy.deepcopy(plain), copy.deepcopy(plain)]
    runs = [(model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)) for model in models]
    rounds = []
    with nt.monitor(models[1]), nt.monitor(models[2], guard=True):
        for _ in range(1 + args.rounds):
            times = [[step(*run, x) for run in runs] for _ in range(16)]
            rounds.append([sum(column) for column in zip(*times, strict=True)])
    ratios = [statistics.median(each[i] / each[0] for each in rounds[1:]) for i in (1, 2)]
    print_row(batch, side, statistics.median(r[0] for r in rounds[1:]) / 0.016, *(f"{r - 1:+.1%}" for r in ratios))

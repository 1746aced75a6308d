"""What nt.monitor adds to a training step of resnet18.

    python examples/benchmarks/monitor_overhead.py

Four equal models take their steps in random turns, so that the machine's noise reaches all alike. The last has no
monitor, and shows that noise. The monitor does its sums every 128 steps, so those are timed together.
"""

import argparse
import copy
import random
import statistics
import time

import timm
import torch

import normtools as nt
from common import print_header, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--sizes", nargs="+", default=["4x64", "4x224"], help="batch size x pixels")
args = parser.parse_args()


def step(model, optimiser, x):
    start = time.perf_counter()
    optimiser.zero_grad()
    model(x).square().mean().backward()
    optimiser.step()
    if args.device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


print_header("Batch", "Pixels", "Plain step, ms", "With the monitor", "With the guard too", "Plain again")
for size in args.sizes:
    batch, side = map(int, size.split("x"))
    x = torch.randn(batch, 3, side, side, device=args.device)
    plain = timm.create_model("resnet18").to(args.device)
    models = [copy.deepcopy(plain) for _ in range(4)]
    runs = [(model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)) for model in models]
    rounds = []
    with nt.monitor(models[1]), nt.monitor(models[2], guard=True):
        for _ in range(args.rounds):
            rounds.append([0.0] * len(runs))
            for _ in range(128):
                for i in random.sample(range(len(runs)), len(runs)):
                    rounds[-1][i] += step(*runs[i], x)
    ratios = [statistics.median(each[i] / each[0] for each in rounds) for i in (1, 2, 3)]
    print_row(batch, side, statistics.median(r[0] for r in rounds) / 0.128, *(f"{r - 1:+.1%}" for r in ratios))

"""BatchNorm, GroupNorm and LayerNorm at batch size 4, with the same weights, batches and steps.

python examples/small_batches.py --plot small-batches.png
"""

import argparse
import math
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import torch

import fashion
import normtools as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default=fashion.FOLDER)
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--plot", default="small-batches.png")
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)  # These swaps come before any training.
torch.set_num_threads(1)  # A batch of 4 is too small to share.
train, test = fashion.read(args.folder, "train"), fashion.read(args.folder, "t10k")


def mean_drift(model):
    """On training images that recalibration does not see."""
    return np.mean([layer.distance for layer in nt.drift(model, train[0][-2000:]).layers])


rows, curves = {}, {}
for seed in range(3):
    for name, to in {"BatchNorm": None, "GroupNorm (8)": "group", "LayerNorm": "layer"}.items():
        torch.manual_seed(seed)
        model = fashion.network()
        if to:
            nt.swap(model, to, groups=8)
        start = time.perf_counter()
        losses = fashion.train(model, *train, steps=args.steps, batch_size=4, rate=3e-3, seed=seed)
        speed, final = 4 * args.steps / (time.perf_counter() - start), np.mean(losses[-args.steps // 5 :])
        curves.setdefault(name, []).append(np.reshape(losses[: args.steps // 20 * 20], (20, -1)).mean(1))
        rows.setdefault(name, []).append(
            [final, *fashion.evaluate(model, *test), math.nan if to else mean_drift(model), speed]
        )
        if not to:
            nt.recalibrate(model, train[0][:2000], method="exact")
            row = [math.nan, *fashion.evaluate(model, *test), mean_drift(model), math.nan]
            rows.setdefault("BatchNorm, recalibrated", []).append(row)
fashion.print_table(["Train loss", "Test loss", "Test accuracy", "Mean drift", "Training images/s"], rows)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
for position, (name, runs) in enumerate(rows.items()):
    right.scatter([run[2] for run in runs], [name] * len(runs), color=f"C{position}")
    if name in curves:
        steps = np.linspace(0, args.steps, 21)[1:]
        left.plot(steps, np.mean(curves[name], 0), color=f"C{position}", label=name)
        left.fill_between(steps, np.min(curves[name], 0), np.max(curves[name], 0), color=f"C{position}", alpha=0.15)
left.set(xlabel="Step", ylabel="Train loss (mean and range of 3 seeds)")
left.legend()
right.set(xlabel="Test accuracy of each seed, %")
right.invert_yaxis()
figure.savefig(args.plot, dpi=100)

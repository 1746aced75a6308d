"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) from a folder, and a small network for it."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

FOLDER = "/usr/share/datasets/fashion-mnist"  # Where Debian's dataset-fashion-mnist puts it.


def read(folder, split):
    """The images and labels of "train" or "t10k"."""

    def values(kind, header):
        return torch.tensor(
            np.frombuffer(gzip.decompress(Path(folder, f"{split}-{kind}-ubyte.gz").read_bytes())[header:], np.uint8)
        )

    return (values("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, values("labels-idx1", 8).long()


def network():
    blocks = []
    for inputs, outputs, stride in [(1, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)]:
        blocks += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model, images, labels, *, steps, batch_size, rate, seed):
    """Adam with a cosine schedule. The seed fixes the batches. Returns the loss of each step."""
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    losses = []
    model.train()
    for rows in torch.randint(len(images), (steps, batch_size), generator=torch.Generator().manual_seed(seed)):
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate(model, images, labels):
    """Loss, and accuracy in per cent, in eval mode."""
    logits = torch.cat([model.eval()(part) for part in images.split(250)])
    return F.cross_entropy(logits, labels).item(), 100 * (logits.argmax(1) == labels).double().mean().item()


def print_table(columns, rows):
    """Markdown, with the mean and standard deviation over seeds in each cell."""
    print("| " + " | ".join(["", *columns]) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name, runs in rows.items():
        values = np.array(runs, dtype=float).T
        digits = [0 if column.mean() > 100 else 1 if column.mean() > 5 else 3 for column in values]
        cells = [
            "" if np.isnan(c).any() else f"{c.mean():.{d}f} ± {c.std(ddof=1):.{d}f}"
            for c, d in zip(values, digits, strict=True)
        ]
        print("| " + " | ".join([name, *cells]) + " |")

"""Fine-tune pretrained resnet18 at batch size 4: with BatchNorm kept, frozen, or swapped for GroupNorm.

    python examples/finetune_after_swap.py

All start from the same weights, and see the same batches of Fashion-MNIST for equal steps.
"""

import argparse
import warnings

import timm
import torch
from torch.nn import functional as F

import fashion
import normtools as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default=fashion.FOLDER)
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--size", type=int, default=64, help="pixels")
parser.add_argument("--groups", type=int, default=32)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)


def enlarged(split, count):
    images, labels = fashion.read(args.folder, split)
    return F.interpolate(images[:count], args.size, mode="bilinear").expand(-1, 3, -1, -1), labels[:count]


train, test = enlarged("train", 10_000), enlarged("t10k", 2_000)
sample = train[0][:160]
EDITS = {
    "BatchNorm kept": lambda model: None,
    "Frozen": nt.freeze,
    "Swapped without data": lambda model: nt.swap(model, groups=args.groups),
    "Swapped with data": lambda model: nt.swap(model, groups=args.groups, data=sample),
}

rows = {name: [] for name in EDITS}
for seed in range(3):
    for name, edit in EDITS.items():
        torch.manual_seed(seed)
        model = timm.create_model(args.model, pretrained=True, num_classes=10)
        edit(model)
        fashion.train(model, *train, steps=args.steps, batch_size=4, rate=2e-4, seed=seed)
        rows[name].append([fashion.evaluate(model, *test)[1]])
fashion.print_table([f"Test accuracy after {args.steps} steps"], rows)

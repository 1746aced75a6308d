"""Fine-tuning after a fitted swap against after a plain one, at equal steps on the same batches.

python examples/finetune_after_swap.py
"""

import argparse
import copy
import warnings

import torch

import fashion
import normtools as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default=fashion.FOLDER)
parser.add_argument("--pretraining", type=int, default=1200, help="steps at batch size 64")
parser.add_argument("--steps", type=int, nargs="+", default=[100, 1000], help="steps at batch size 4")
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)
torch.set_num_threads(1)
train, test = fashion.read(args.folder, "train"), fashion.read(args.folder, "t10k")
sample = train[0][:160]
SWAPS = {
    "BatchNorm kept": None,
    "plain swap": {},
    "fitted": {"data": sample},
    "fitted and rebalanced": {"data": sample, "rebalance": True},
}

rows = {name: [] for name in SWAPS}
for seed in range(3):
    torch.manual_seed(seed)
    pretrained = fashion.network()
    fashion.train(pretrained, *train, steps=args.pretraining, batch_size=64, rate=1e-2, seed=seed)
    for name, options in SWAPS.items():
        swapped = copy.deepcopy(pretrained)
        if options is not None:
            nt.swap(swapped, "group", groups=8, **options)
        scores = [fashion.evaluate(swapped, *test)[1]]
        for steps in args.steps:
            model = copy.deepcopy(swapped)
            fashion.train(model, *train, steps=steps, batch_size=4, rate=1e-3, seed=seed + 100)
            scores.append(fashion.evaluate(model, *test)[1])
        rows[name].append(scores)
fashion.print_table([f"Test accuracy after {steps} steps" for steps in (0, *args.steps)], rows)

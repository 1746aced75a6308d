"""Top-1 accuracy after a swap, fitted and then distilled without labels, with the time that the call took.

python examples/benchmarks/distillation.py photos CALIBRATION_PHOTOS LABELLED_PHOTOS --swaps 32 --steps 200 1000
python examples/benchmarks/distillation.py fashion FASHION_MNIST
"""

import argparse
import copy
import time
import warnings

import torch

import normtools as nt
from cases import add_arguments, load_task
from common import print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
add_arguments(parser)
parser.add_argument("--swaps", nargs="+", default=["1", "32", "layer"], help="numbers of groups, or layer")
parser.add_argument("--steps", nargs="+", type=int, default=[200])
parser.add_argument("--samples", type=int, default=500)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)
task = load_task(args)
data = task.calibration[0][: args.samples]


@torch.no_grad()
def response_to_scale(model):
    """The most that any new layer's output grows when the varying part of its input is doubled.

    A layer that really normalises gives 1, and one whose variance is all eps and constant offsets gives 2.
    """
    growth = []

    def hook(layer, args, output):
        mean = args[0].mean((0, 2, 3), keepdim=True)
        doubled = layer.forward(2 * args[0] - mean)
        growth.append(float(doubled.std((0, 2, 3)).norm() / output.std((0, 2, 3)).norm()))

    layers = [m for m in model.modules() if isinstance(m, (torch.nn.GroupNorm, torch.nn.LayerNorm))]
    handles = [layer.register_forward_hook(hook) for layer in layers]
    model.eval()(task.test[0][:64])
    for handle in handles:
        handle.remove()
    return max(growth)


print(f"Original: {top1(task.model, *task.test):.1f}. {len(data)} samples, {torch.get_num_threads()} threads.")
print_header("Swap", "Steps", "Kept step", "Top-1", "Seconds", "Response to scale")
for swap in args.swaps:
    for steps in (None, *args.steps):
        model, start = copy.deepcopy(task.model), time.perf_counter()
        options = {"groups": int(swap)} if swap.isdigit() else {"to": swap}
        report = nt.swap(model, data=data, distill=steps, **options)
        seconds = round(time.perf_counter() - start)
        print_row(
            swap, steps or 0, report.distilled, top1(model, *task.test), seconds, f"{response_to_scale(model):.2f}"
        )

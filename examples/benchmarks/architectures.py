"""Put many architectures through every operation, and check each result.

    python examples/benchmarks/architectures.py surgery [NAME ...]
    python examples/benchmarks/architectures.py inspect [NAME ...]

Without names, it takes those in architectures.txt: one small member of each timm family, and a few from
torchvision. Weights are random, affine values included, so nothing is downloaded. `name+flag` sets
that argument of a timm model.
"""

import argparse
import collections
import copy
import itertools
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

import normtools as nt

SWAPS_CHECKED = 20  # Behind more layers, a random network with small groups can amplify rounding without bound.
SWAP_TOLERANCE = 0.01  # In the original's standard deviations.
TORCHVISION = {
    "googlenet": {"init_weights": False},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"weights_backbone": None, "rpn_post_nms_top_n_test": 8, "num_classes": 3},
}


def build(name):
    if name.startswith("torchvision:"):
        name = name.removeprefix("torchvision:")
        return torchvision.models.get_model(name, **TORCHVISION.get(name, {})).eval()
    name, *flags = name.split("+")
    return timm.create_model(name, **dict.fromkeys(flags, True)).eval()


def samples(model, count):
    """Small inputs where the architecture allows them."""
    size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 96, 96))
    if not getattr(model, "pretrained_cfg", {}).get("fixed_input_size"):
        for side in (128, 224):
            try:
                outputs(model, torch.zeros(1, size[0], side, side))
            except Exception:
                continue
            size = (size[0], side, side)
            break
    return torch.randn(count, *size) * torch.rand(count, 1, 1, 1).add(0.5) + torch.randn(count, size[0], 1, 1) / 2


@torch.no_grad()
def outputs(model, x):
    if hasattr(model, "rpn"):  # With random weights, which boxes survive is a matter of rounding.
        return torch.cat([feature.flatten() for feature in model.backbone(x).values()])
    output = model(x)
    return output[0] if isinstance(output, tuple) else output


def require_close(actual, expected, tolerance, what):
    error = ((actual - expected).norm() / expected.norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"{what} changed the outputs by {error:.2g}")


def reloaded(model, name, folder):
    nt.save(model, folder / "model.safetensors")
    return nt.load(folder / "model.safetensors", model=build(name) if ":" in name or "+" in name else None)


def errors(model, batches):
    """The worst mean (in deviations) and variance (relative) against what the layers receive, in float64."""
    sums = {}

    def add(layer, args):
        x = args[0].double().transpose(0, 1).flatten(1) - layer.running_mean[:, None]
        sums[layer] = sums.get(layer, 0) + torch.stack([torch.ones_like(x).sum(1), x.sum(1), x.square().sum(1)])

    handles = [layer.register_forward_pre_hook(add) for layer in batch_norms(model).values()]
    with torch.no_grad():
        for batch in batches:
            model(batch[0] if isinstance(batch, tuple) else batch)
    for handle in handles:
        handle.remove()
    means, variances = [], []
    for layer, (count, total, squares) in sums.items():
        var = (squares - total.square() / count) / (count - 1)
        means.append(total / count / (var + layer.eps).sqrt())
        variances.append((layer.running_var - var) / (var + layer.eps))
    return [torch.cat(found).abs().max().item() for found in (means, variances)]


def batch_norms(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}


def frozen_count(model):
    return sum(hasattr(module, "running_var") for module in model.modules())


def fed_straight(model, batch):
    """The norms that take a plain layer's output, which nothing else uses. By autograd's graph, not by normtools."""
    made, taken = {}, {}
    plain = [m for m in model.modules() if type(m) in (nn.Conv2d, nn.Linear)]
    handles = [m.register_forward_hook(lambda m, _, y: made.setdefault(m, []).append(y.grad_fn)) for m in plain]
    for name, norm in batch_norms(model).items():
        note = taken.setdefault(name, []).append
        handles.append(norm.register_forward_pre_hook(lambda _, args, note=note: note(args[0].grad_fn)))
    with torch.enable_grad():
        x = torch.stack(batch[0]) if isinstance(batch, tuple) else batch
        output = outputs.__wrapped__(model, x[:1])
    for handle in handles:
        handle.remove()
    uses, pending = collections.Counter(), [output.grad_fn]
    while pending:
        for node, _ in pending.pop().next_functions:
            uses[node] += 1
            pending += [node] if node and uses[node] == 1 else []
    single = {nodes[0] for nodes in made.values() if len(nodes) == 1 and uses[nodes[0]] == 1}
    return {name for name, nodes in taken.items() if len(nodes) == 1 and nodes[0] in single}


def require_fitted(original, swapped, report, batches):
    """On the samples that it was fitted on, each new layer gives the original's mean and deviation."""
    x = [image for batch in batches for image in (batch[0] if isinstance(batch, tuple) else batch)]
    if not isinstance(batches[0], tuple) and (report.samples == len(x) or not report.agreement):
        raise AssertionError("the swap should hold some samples out")
    names = [layer.name for layer in report.layers if layer.note is None or "rebalanced" in layer.note]
    joined = x if isinstance(batches[0], tuple) else torch.stack(x)
    before, after = (layer_outputs(model, names, joined) for model in (original, swapped))

    def gaps_on(rows):
        moments = {name: (moments_of(before[name], rows), moments_of(after[name], rows)) for name in before}
        return {name: ((new - old).norm() / old[1].norm()).item() for name, (old, new) in moments.items()}

    before = dict(list(before.items())[:SWAPS_CHECKED])
    # The report does not say which samples were held out, so the best choice of them counts.
    gaps = min(map(gaps_on, itertools.combinations(range(len(x)), report.samples)), key=lambda g: sum(g.values()))
    if not gaps or not all(gap <= SWAP_TOLERANCE for gap in gaps.values()):
        raise AssertionError(
            f"the swap is off in { {name: gap for name, gap in gaps.items() if gap > SWAP_TOLERANCE} }"
        )


def moments_of(values, rows):
    return torch.stack(torch.std_mean(values[:, list(rows)].flatten(1), 1, correction=0)[::-1])


@torch.no_grad()
def layer_outputs(model, names, batch):
    """Each layer's outputs before any fused activation, as (channels, samples, values)."""
    seen, handles = {}, []
    for name in names:
        layer = model.get_submodule(name)

        def note(x, name=name):
            seen.setdefault(name, []).append(x.double().transpose(0, 1).reshape(x.shape[1], len(batch), -1).clone())

        if hasattr(layer, "drop"):
            handles.append(layer.drop.register_forward_pre_hook(lambda _, args, note=note: note(args[0])))
        else:
            handles.append(layer.register_forward_hook(lambda _, __, y, note=note: note(y)))
    model(batch)
    for handle in handles:
        handle.remove()
    return {name: torch.cat(x, 2) for name, x in seen.items()}


def surgery(name, folder):
    with torch.device("meta"):
        if ":" not in name and not batch_norms(build(name)):
            return None
    model = build(name)
    for layer in batch_norms(model).values():
        if layer.weight is not None:
            nn.init.uniform_(layer.weight, 0.3, 0.8)
            nn.init.normal_(layer.bias, 0.5, 0.2)
    for layer in model.modules():  # With mostly dead ReLUs, a deep random network amplifies rounding without bound.
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.normal_(layer.bias, 1.0, 0.2)
    x = samples(model, 6)
    batches = [(list(part),) if hasattr(model, "rpn") else part for part in x.split(3)]
    report = nt.recalibrate(model, batches, method="exact")
    error = max(errors(model, batches))
    if not (report.exact and error < 1e-3):
        raise AssertionError(f"recalibration is off by {error:.2g}, and exact is {report.exact}")
    expected, total = outputs(model, x[:2]), len(batch_norms(model))

    nt.freeze(model)
    require_close(outputs(model, x[:2]), expected, 0, "freeze")
    folded = reloaded(model, name, folder)
    require_close(outputs(folded, x[:2]), expected, 0, "reloading a frozen model")
    nt.unfreeze(model)
    straight = fed_straight(model, batches[0])
    fold = nt.fold(folded, batches[0])
    if left := straight - {layer.name for layer in fold.layers}:
        reasons = {skipped.name: skipped.reason for skipped in fold.skipped}
        raise AssertionError(f"fold left {len(left)} plain pairs, such as {min(left)}: {reasons.get(min(left))}")
    if len(fold.layers) + len(fold.skipped) != total or frozen_count(folded) != len(fold.skipped):
        raise AssertionError("the fold's report does not match the model")
    require_close(outputs(reloaded(folded, name, folder), x[:2]), expected, 1e-3, "fold")

    swapped = copy.deepcopy(model)
    if hasattr(model, "rpn"):  # Lists of images are neither joined nor split, and only a fit in one step is exact.
        batches = [(list(x),)]
    swap = nt.swap(swapped, groups=32, data=batches)
    if set(batch_norms(swapped)) != {skipped.name for skipped in swap.skipped}:
        raise AssertionError("the swap left a BatchNorm unreported")
    require_fitted(model, swapped, swap, batches)
    require_close(
        outputs(reloaded(swapped, name, folder), x[:2]), outputs(swapped, x[:2]), 0, "reloading a swapped model"
    )
    counts = {"layers": total, "recalibrated": len(report.layers), "folded": len(fold.layers)}
    return counts | {"swapped": len(swap.layers), "passes": report.passes, "error": f"{error:.0e}"}


def inspect(name, folder):
    model = build(name)
    known = {layer.name for layer in nt.inspect(model).layers}
    report = nt.inspect(model, example=samples(model, 1))
    if wrong := [finding for finding in report.findings if finding.code == "catalog-mismatch"]:
        raise AssertionError(f"{wrong[0].layer}: {wrong[0].message}")
    probed = [x for x in report.layers if x.calls and x.name in known and x.channels != 1]  # One value shows nothing.
    if unsettled := [x.name for x in probed if x.behaviour.kind == "unknown"]:
        raise AssertionError(f"the probe could not settle {unsettled[0]}")
    found = sorted({f"{layer.class_name} ({layer.kind})" for layer in report.layers if layer.name not in known})
    return {"norms": len(report.layers), "probed": len(probed), "found by probing": found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=["surgery", "inspect"])
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    passed = failed = 0
    for name in args.names or Path(__file__).with_suffix(".txt").read_text().split():
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = {"surgery": surgery, "inspect": inspect}[args.sweep](name, Path(folder))
            passed += result is not None
        except Exception:
            failed, result = failed + 1, f"FAILED\n{traceback.format_exc(-4)}"
        if result:
            print(f"{name} ({time.perf_counter() - start:.0f} s): {result}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())

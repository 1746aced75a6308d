"""Re-estimate the statistics of a resnet18 that is prepared for QAT with 4-bit weights.

    python examples/benchmarks/qat.py CALIBRATION_PHOTOS LABELLED_PHOTOS

The quantisers' ranges come from the calibration photos. There is no training, so rounding is all that differs.
"""

import argparse
import copy
import warnings

import torch
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.optim.swa_utils import update_bn

import normtools as nt
from common import load_images, print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration")
parser.add_argument("evaluation")
args = parser.parse_args()
warnings.simplefilter("ignore", DeprecationWarning)

original = nt.load("timm/resnet18.a1_in1k")
data = load_images(args.calibration, original)[0].split(32)
images, labels = load_images(args.evaluation, original)
weights = tq.FakeQuantize.with_args(
    observer=tq.PerChannelMinMaxObserver,
    quant_min=-8,
    quant_max=7,
    dtype=torch.qint8,
    qscheme=torch.per_channel_symmetric,
)
activations = tq.FakeQuantize.with_args(observer=tq.MinMaxObserver, quant_min=0, quant_max=255)
mapping = tq.QConfigMapping().set_global(tq.QConfig(activations, weights))
model = prepare_qat_fx(original.train(), mapping, (data[0],)).eval()
with torch.no_grad():
    for batch in data:
        model(batch)

print_header("Statistics", "Top-1", "Other tensors changed", "Exact", "Remaining error")
for name in ("stored", "update_bn", "default", "exact"):
    twin, report = copy.deepcopy(model), None
    if name == "update_bn":
        update_bn(data, twin.apply(tq.disable_observer))
        twin.apply(tq.enable_observer)
    if name in ("default", "exact"):
        report = nt.recalibrate(twin, data, method="exact" if name == "exact" else "auto")
    state = model.state_dict()
    others = [k for k, v in twin.state_dict().items() if ".bn." not in k and not torch.equal(v, state[k])]
    claims = (report.exact, report.remaining_error or "") if report else ("", "")
    print_row(name, top1(twin.apply(tq.disable_observer), images, labels), len(others), *claims)

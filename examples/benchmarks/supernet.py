"""Recalibrate subnets of a Once-for-All supernet (Cai et al., 2020), trained here on scikit-learn's digits.

    pip install ofa gdown && python examples/benchmarks/supernet.py

Each subnet uses a slice of the supernet's BatchNorm layers. The rival is that package's own function.
"""

import copy
import random
import sys
from pathlib import Path

from ofa.imagenet_classification.elastic_nn.networks import OFAMobileNetV3
from ofa.imagenet_classification.elastic_nn.utils import set_running_statistics

import normtools as nt
from common import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent))
import digits

(images, labels), test = digits.load()
images, test = images.expand(-1, 3, -1, -1), (test[0].expand(-1, 3, -1, -1), test[1])
random.seed(0)
model = OFAMobileNetV3(10, width_mult=0.25, ks_list=[3, 5], expand_ratio_list=[2, 4, 6], depth_list=[1, 2])
with model.register_forward_pre_hook(lambda module, args: module.sample_active_subnet() and None):
    digits.train(model, images, labels, epochs=12)

print_header("Subnet (kernel, expansion, depth)", "Stored", "OFA's function", "Default", "Method exact", "Was it exact")
for subnet in ((3, 2, 1), (3, 4, 2), (5, 6, 2)):
    model.set_active_subnet(*subnet)
    theirs, ours, exact = (copy.deepcopy(model) for _ in range(3))
    set_running_statistics(theirs, list(zip(images[:400].split(40), labels[:400].split(40), strict=True)))
    nt.recalibrate(ours, images[:400].split(40))
    report = nt.recalibrate(exact, images[:400].split(40), method="exact")
    print_row(subnet, *(100 * digits.accuracy(each, *test) for each in (model, theirs, ours, exact)), report.exact)

"""Streaming against the exact method on a pruned network, at several batch sizes, shuffled and sorted by class.

    python examples/benchmarks/streaming_accuracy.py photos CALIBRATION_PHOTOS LABELLED_PHOTOS
    python examples/benchmarks/streaming_accuracy.py fashion FASHION_MNIST

The batches come from a generator, so only a buffer can shuffle them. The last column leaves that 16 MiB.
"""

import argparse
import warnings

import torch

import normtools as nt
from cases import add_arguments, damaged, load_task
from common import print_header, print_row, top1

parser = argparse.ArgumentParser(description=__doc__)
add_arguments(parser)
args = parser.parse_args()
warnings.simplefilter("ignore", nt.NormToolsWarning)
task = load_task(args)
images, labels = task.calibration


def accuracy(order, size, **options):
    model = damaged(task.model, "pruned")
    nt.recalibrate(model, iter(images[order].split(size)), keep=0, **options)
    return top1(model, *task.test)


orders = {"shuffled": torch.randperm(len(images), generator=torch.manual_seed(0)), "sorted": labels.argsort()}
print(f"Exact, on {len(images):,} images: {accuracy(orders['sorted'], 32, method='exact'):.1f}")
print_header("Streaming", "Batches of 1", "4", "32", "32, with memory of 64 MiB")
for name, order in orders.items():
    print_row(name, *(accuracy(order, size) for size in (1, 4, 32)), accuracy(order, 32, memory=2**26))

"""Helpers that the benchmarks share."""

import random
import re
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

import normtools as nt


def load_images(folder, model, limit=None):
    """Preprocessed images and labels as two tensors."""
    return next(iter(torch.utils.data.DataLoader(data := nt.images(folder, model, max_samples=limit), len(data))))


@torch.no_grad()
def logits(model, images):
    model.eval()
    return torch.cat([model(part.contiguous(memory_format=torch.channels_last)) for part in images.split(8)])


def top1(model, images, labels):
    return 100 * (logits(model, images).argmax(1) == labels).double().mean().item()


def run_timed(command, **options):
    """The seconds that a process takes, and what it prints."""
    start = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout
    return time.perf_counter() - start, printed


def peak_megabytes():
    """This process's own peak, as Linux gives it. getrusage would include that of the parent."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith("VmHWM")).split()[1]) / 1024


def print_row(*cells):
    print("| " + " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def sentences(tokenizer, count, skip=0):
    """Padded batches of English sentences from Python's own manual, which every installation has."""
    prose = re.findall(r"(?<=\. )[A-Z][^.*=>]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    chosen = random.Random(0).sample(sorted(set(prose)), count + skip)[skip:]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(chosen[start : start + 32], **options)) for start in range(0, count, 32)]

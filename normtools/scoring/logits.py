"""Tell logits from embeddings and feature maps, which have the same shapes."""

import re

from torch import nn

from normtools.data.batches import Batch
from normtools.data.runner import ModelRunner
from normtools.layers.operators import LINEAR_OPERATORS
from normtools.layers.walk import unwrap
from normtools.running.flow import Flow, Value
from normtools.running.sandbox import isolated
from normtools.running.trees import tensors
from normtools.scoring.predictions import class_scores, is_detections, named_logits

# What may stand between a classifier's last layer and its output.
_KEEP_LOGITS = {
    *("softmax", "log_softmax", "interpolate", "upsample_bilinear2d", "mean", "sum", "add", "add_", "mul", "div"),
    *("avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool2d"),
    *("flatten", "reshape", "contiguous", "clone", "to", "float", "dropout", "stack", "cat"),
}
_QUANTISERS = re.compile(r"fake_quant|^(de)?quantize")
_PRODUCTS = {*LINEAR_OPERATORS, "addmm", "matmul", "convolution"}


def count_logits(runner: ModelRunner, batch: Batch) -> int | None:
    """Return how many logits the model gives for one sample (0 for detections), or None if it gives none.

    They are known by the output's name, by the class count that the model declares, or by coming straight from a layer.
    """
    flow, payload = Flow(), runner.place(batch)
    with isolated(runner.model), flow:
        output = runner.call(payload)
    if is_detections(output):
        return 0
    if (scores := class_scores(output, batch.samples)) is None:
        return None
    classes, count = scores.shape[-1], scores[0].numel()
    if named_logits(output) is not None or classes == _declared_classes(runner.model):
        return count
    if scores.ndim > 3 and any(t.shape[1:2] == (classes,) for t in tensors(batch.payload)[:1]):
        return None  # It is likely an image again.
    value = flow.known(scores)
    return count if value is not None and _from_a_layer(value, classes) else None


def _declared_classes(model: nn.Module) -> object:
    return getattr(unwrap(model), "num_classes", None)


def _from_a_layer(value: Value, classes: int) -> bool:
    if value.op in _PRODUCTS:
        return value.layout.shape[1 if "conv" in value.op else -1] == classes
    if _QUANTISERS.search(value.op or ""):  # Its other inputs are its range.
        return bool(value.inputs) and _from_a_layer(value.inputs[0], classes)
    computed = [source for source in value.inputs if source.op and source.layout.shape]
    if value.op in ("add", "add_") and any("conv" in (x.op or "") and _from_a_layer(x, classes) for x in computed):
        return True  # A residual head, as in MONAI's UNet.
    return value.op in _KEEP_LOGITS and bool(computed) and all(_from_a_layer(source, classes) for source in computed)

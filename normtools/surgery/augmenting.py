"""Vary training images by shifting them, which keeps what any convolutional network was meant to see."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.data.batches import Batch
from normtools.data.model_info import image_channels
from normtools.running.trees import map_tensors, tensors

_SHIFT = 8  # Up to one part in so many of each side.


def takes_images(model: nn.Module, batches: Sequence[Batch]) -> bool:
    """Return True if the model gets nothing but images. A second input, such as a mask, might have to move along."""
    channels = image_channels(model)

    def only_images(batch: Batch) -> bool:
        x, *others = tensors(batch.payload) or [torch.empty(0)]
        return not (others or batch.masks) and x.is_floating_point() and x.ndim == 4 and x.shape[1] == channels

    return all(map(only_images, batches))


def augmented(batch: Batch, generator: torch.Generator) -> Batch:
    """Return the batch with each image shifted by a random amount, and its edges reflected."""

    def shifted(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        down, across = height // _SHIFT, width // _SHIFT
        padded = F.pad(images, (across, across, down, down), mode="reflect")
        corners = (torch.randint(2 * n + 1, (len(images),), generator=generator, device="cpu") for n in (down, across))
        return torch.stack([x[:, i : i + height, j : j + width] for x, i, j in zip(padded, *corners, strict=True)])

    return replace(batch, payload=map_tensors(shifted, batch.payload))

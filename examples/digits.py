"""scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI repository), and a small timm CNN for them."""

import timm
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F


def load():
    """Images in [0, 1] at 32×32 with their labels, as (train, test)."""
    torch.manual_seed(0)
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, 32, mode="bilinear")
    labels, order = torch.tensor(digits.target), torch.randperm(len(images))
    return [(images[rows], labels[rows]) for rows in order.split(1200)]


def faded(images):
    """The same digits through a worse scanner: less contrast, on grey."""
    return 0.3 * images + 0.4


def network():
    settings = {"input_size": (1, 32, 32), "mean": (0.0,), "std": (1.0,)}
    return timm.create_model("test_resnet", in_chans=1, num_classes=10, pretrained_cfg_overlay=settings)


def train(model, images, labels, epochs=4, rate=3e-3):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(40):
            optimiser.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model, images, labels):
    return (model.eval()(images).argmax(1) == labels).double().mean().item()

"""Small transformers, written as people write them."""

import torch
from torch import nn

WIDTH = 12


def with_random_affines(model):
    """Fresh norms hide mistakes: their weights are 1 and their biases 0. So do fresh biases and scales."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


class Block(nn.Module):
    def __init__(self, norm, pre):
        super().__init__()
        self.norm, self.pre = norm(WIDTH), pre
        self.up, self.down, self.drop = nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH), nn.Dropout(0.1)

    def branch(self, x):
        return self.drop(self.down(self.up(x).tanh()))

    def forward(self, x):
        return x + self.branch(self.norm(x)) if self.pre else self.norm(x + self.branch(x))


class Encoder(nn.Module):
    """Takes (samples, tokens, 5), and classifies by the first token."""

    def __init__(self, norm=nn.LayerNorm, pre=True):
        super().__init__()
        self.embed, self.positions = nn.Linear(5, WIDTH), nn.Parameter(torch.randn(1, WIDTH, WIDTH))
        self.blocks = nn.Sequential(Block(norm, pre), Block(norm, pre))
        self.last, self.head = norm(WIDTH), nn.Linear(WIDTH, 4)
        with_random_affines(self)

    def forward(self, x):
        return self.head(self.last(self.blocks(self.embed(x) + self.positions[:, : x.shape[1]]))[:, 0])


def torch_encoder(norm_first=True):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 20, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=not norm_first)
    return with_random_affines(nn.Sequential(nn.Linear(5, WIDTH), encoder, nn.Linear(WIDTH, 4)))


def sequences(count=8, tokens=WIDTH):
    """As many tokens as features, so that a wrong axis raises no error."""
    return torch.randn(count, tokens, 5) + 0.5

"""Small models, and oracles that share no code with normtools."""

import copy
from contextlib import contextmanager

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

DEVICES = ["cpu", "cuda"]  # For a parameter named `device`. Without a GPU, conftest.py simulates one.


def randomised(model):
    """Fresh norms hide mistakes: their weights are 1 or 0, and their statistics 0 and 1."""
    with torch.no_grad():
        for module in model.modules():
            if getattr(module, "running_var", None) is not None:
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.5, 1.5)
                if getattr(module, "weight", None) is not None:
                    module.weight.uniform_(0.5, 1.2).mul_(torch.randn_like(module.weight).add(1.5).sign())
                if getattr(module, "bias", None) is not None:
                    module.bias.normal_(0, 0.2)
    return model


def cnn():
    return randomised(
        nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
            nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU(),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4),
        )
    )  # fmt: skip


def tiny_timm(name="test_resnet", **options):
    overlay = {"input_size": (options.get("in_chans", 3), 32, 32)}
    return randomised(timm.create_model(name, pretrained_cfg_overlay=overlay, **options)).eval()


class Net(nn.Module):
    """A model from a function of (self, *inputs) and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, x):
        return self.function(self, x)


class Whitener(nn.Module):
    """A hand-written BatchNorm over the last axis."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.gamma = nn.Parameter(torch.rand(size) + 0.5)

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(var.detach(), 0.1)
        return (x - mean) / (var + 1e-4).sqrt() * self.gamma


def pictures(count=40, size=12):
    return torch.randn(count, 3, size, size) * torch.rand(count, 1, 1, 1).add(0.5) + torch.randn(count, 3, 1, 1)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@torch.no_grad()
def outputs(model, x):
    modes = {module: module.training for module in model.modules()}
    result = model.eval()(x)
    for module, mode in modes.items():
        module.training = mode
    return result


def received(model, batches, call=lambda model, batch: model(batch)):
    """What each layer with statistics receives in eval mode, as float64 (values, channels)."""
    seen, handles = {}, []
    for name, module in model.named_modules():
        if getattr(module, "running_var", None) is not None:

            def hook(module, args, name=name):
                x = args[0] if isinstance(module, Whitener) else args[0].movedim(1, -1)
                seen.setdefault(name, []).append(x.double().flatten(0, -2).clone())

            handles.append(module.register_forward_pre_hook(hook))
    for batch in batches:
        with torch.no_grad():
            call(model.eval(), copy.deepcopy(batch))
    for handle in handles:
        handle.remove()
    return {name: torch.cat(parts) for name, parts in seen.items()}


def assert_statistics(layer, values):
    var, mean = torch.var_mean(values.double().cpu(), 0)
    assert ((layer.running_mean.cpu() - mean).abs() <= 1e-4 * (var + 1e-5).sqrt()).all()
    assert ((layer.running_var.cpu() - var).abs() <= 1e-3 * (var + 1e-5)).all()


def assert_exact(model, batches, **options):
    seen = received(model, batches, **options)
    assert seen
    for name, values in seen.items():
        assert_statistics(model.get_submodule(name), values)


def snapshot(model):
    """Everything about a model that an operation could disturb."""
    state = {}
    for name, module in model.named_modules(remove_duplicate=False):
        hooks = (len(module._forward_hooks), len(module._forward_pre_hooks))
        state[name] = (id(module), module.training, getattr(module, "momentum", None), hooks, sorted(vars(module)))
        for leaf, t in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            content = t.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            state[f"{name}.{leaf}"] = (id(t), t.dtype, t.device, t.stride(), t.requires_grad, content)
    return state


@contextmanager
def unchanged(model):
    before, random_state = snapshot(model), torch.get_rng_state()
    yield
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)


@contextmanager
def precision(conv="ieee", matmul="ieee"):
    """TF32 on or off. cudnn.flags() would also switch cuDNN itself off."""
    if hasattr(torch.backends.cudnn, "conv"):  # From torch 2.9.
        cudnn, name, values = torch.backends.cudnn.conv, "fp32_precision", (conv, matmul)
    else:
        cudnn, name, values = torch.backends.cudnn, "allow_tf32", (conv == "tf32", matmul == "tf32")
    backends = cudnn, torch.backends.cuda.matmul
    before = [getattr(backend, name) for backend in backends]
    for backend, value in zip(backends, values, strict=True):
        setattr(backend, name, value)
    try:
        yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            setattr(backend, name, value)


def write_images(folder, count=12, classes=("",), seed=0):
    generator = np.random.default_rng(seed)
    for i in range(count):
        path = folder / classes[i % len(classes)] / f"{i:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 128, (40 + i, 48, 3)) + generator.integers(0, 128, 3)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def logged(folder):
    """What TensorBoard would show: for each tag, the value at each step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}

"""Where to compute, and in what precision."""

from functools import cache

import torch
from torch import Tensor, nn

from normtools.errors import ArgumentError, brief

Device = str | torch.device | None
CPU = torch.device("cpu")
DEVICE_TYPES = ("cpu", "cuda", "mps")
_LEAST_OVERLAPPED = 2**16  # Bytes.
_CHOICES = "use cpu, cuda, cuda:N or mps"


def resolve_device(device: Device, model: nn.Module | None = None) -> torch.device:
    """Return the device asked for, checked; or else the one that the model starts on."""
    if device is None:
        first = next(iter([*model.parameters(), *model.buffers()]), None) if model is not None else None
        return CPU if first is None else first.device
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ArgumentError(f"{device!r} is not a device; {_CHOICES}") from None
    if device.type not in DEVICE_TYPES:
        raise ArgumentError(f"the device {device} is not supported; {_CHOICES}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("CUDA was asked for, but torch finds no GPU; use the device cpu")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ArgumentError("MPS was asked for, but torch finds no Apple GPU; use the device cpu")
    try:
        return torch.empty(0, device=device).device
    except RuntimeError as error:
        raise ArgumentError(f"the device {device} is not usable ({brief(error)}); choose another") from None


def copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """Return a copy on the device. To a GPU it goes through pinned memory on a side stream, beside queued kernels."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (device.type == "cuda" and tensor.is_cpu and plain and tensor.nbytes >= _LEAST_OVERLAPPED):
        return tensor.to(device, dtype, copy=True)
    side, main = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.device(device):  # Pinning, and leaving the stream, would make a context on the current GPU.
        pinned = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(side):
            moved = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    moved.record_stream(main)  # Or the side stream could reuse its memory while the model still reads it.
    return moved


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one side stream, since each stream has its own pool of freed memory."""
    return torch.cuda.Stream(device)


def float64_device(device: torch.device) -> torch.device:
    """Return the device for float64 arithmetic: this one, or the host for MPS, which has none."""
    return CPU if device.type == "mps" else device


def float64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(float64_device(tensor.device)).double()


def float_bytes(model: nn.Module, device: torch.device) -> int:
    """Return the size of the narrowest floats that the model computes in."""
    # accelerate puts autocast around a model's forward, and keeps the original under this name.
    if torch.is_autocast_enabled(device.type) or any("_original_forward" in vars(m) for m in model.modules()):
        return 2
    sizes = [t.element_size() for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    return max(min(sizes, default=4), 2)


def uses_tf32(device: torch.device) -> bool:
    """Return True if float32 convolutions or matmuls may round their inputs to 10 bits."""
    if device.type != "cuda":
        return False
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # From torch 2.9, where reading the older flags can raise.
        return bool((cudnn.enabled and cudnn.conv.fp32_precision == "tf32") or matmul.fp32_precision == "tf32")
    return bool((cudnn.enabled and cudnn.allow_tf32) or matmul.allow_tf32)

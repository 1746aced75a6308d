"""An accelerator for machines without one: `with SimulatedDevice(): model.to("cuda")`.

Values stay on the CPU. A table says which storages count as being on the device, and every torch call is held
to a device's rules: no mixing with host tensors, no numpy, no host generator, no float64 on MPS, TF32 on CUDA.
Streams only keep a log. It covers forward passes only, and shows nothing about real kernels, NCCL or speed.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")
MOVES = {"to", "cpu", "cuda", "type_as"}
READS = {"item", "tolist", "equal", "allclose", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
KEEP_THEIR_PLACE = {"copy_", "view_as", "expand_as", "reshape_as", "__set__", "_has_compatible_shallow_copy_type"}
FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "arange", "tensor", "as_tensor"}


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def numbered(device):
    device = torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


def allows_tf32(backend):
    if hasattr(torch.backends.cudnn, "conv"):  # From torch 2.9.
        return backend.fp32_precision == "tf32"
    return backend.allow_tf32


def with_ten_bits(x):
    if x.dtype != torch.float32:
        return x
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


class SimulatedDevice(TorchFunctionMode):
    """`free` is the device's free memory. `default` acts as torch.set_default_device. `reads` counts host syncs.

    `contexts` has each GPU that was current when a stream was left, since CUDA then makes a context on it.
    """

    def __init__(self, free=2**33, default=None):
        super().__init__()
        self._free, self.default = free, default
        self._places = {}  # By StorageWeakRef, since Python's weak references to a live storage can die in torch 2.6.
        self.reads = 0
        self.log, self._stream = [], "main"
        self.contexts, self._current = set(), numbered("cuda")

    def __enter__(self):
        self._patches = ExitStack()
        for owner, name, answer in [
            (torch.cuda, "is_available", True),
            (torch.cuda, "is_bf16_supported", True),
            (torch.cuda, "is_current_stream_capturing", False),
            (torch.cuda, "mem_get_info", (self._free, self._free)),
            (torch.cuda, "memory_reserved", 0),
            (torch.cuda, "memory_allocated", 0),
            (torch.backends.mps, "is_available", True),
        ]:
            self._patches.enter_context(mock.patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        main = mock.Mock(wait_stream=lambda stream: self.log.append(f"main waits for {stream}"))
        main.is_capturing.return_value = False
        for owner in (torch.cuda, torch.accelerator):
            self._patches.enter_context(mock.patch.object(owner, "current_stream", lambda *_: main))
        self._patches.enter_context(mock.patch.object(torch.cuda, "stream", self._on_stream))
        self._patches.enter_context(mock.patch.object(torch.cuda.device, "__enter__", lambda own: self._select(own)))
        self._patches.enter_context(mock.patch.object(torch.cuda.device, "__exit__", lambda own, *_: self._leave(own)))
        self._patches.enter_context(mock.patch("normtools.running.devices._copy_stream", lambda _: "side"))
        self._patches.enter_context(
            mock.patch.object(torch.Tensor, "record_stream", lambda *_: self.log.append("kept for main"))
        )
        return super().__enter__()

    @contextmanager
    def _on_stream(self, stream):
        self._stream = stream
        yield
        self._stream = "main"
        self.contexts.add(self._current)

    def _select(self, context):
        context.before, self._current = self._current, torch.device("cuda", context.idx)

    def _leave(self, context):
        self._current = context.before

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (field := getattr(func.__self__, "__name__", "")) in ("device", "is_cpu", "is_cuda"):
            place = self._place(args[0])
            return place if field == "device" else field == f"is_{place.type}"
        if name == "__get__" and field in ("grad", "_grad"):  # Autograd makes these out of sight.
            return self._put(func(*args), self._place(args[0]))
        if func is torch.device or name in ("__get__", "_parse_to", "untyped_storage", *KEEP_THEIR_PLACE):
            return func(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            self.log.append("pinned")
        if kwargs.get("non_blocking"):
            self.log.append(f"copied on {self._stream}")
        if name in MOVES:
            return self._move(name, args, kwargs)
        place = self._result_place(name, args, kwargs)
        if place.type not in ("cuda", "mps"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"a tensor on {place} cannot become an array")
        self.reads += name in READS
        if place.type == "cuda" and self._rounds(name):
            args = (*map(with_ten_bits, args[:2]), *args[2:])
        casting = torch.is_autocast_enabled(place.type)
        with torch.autocast("cpu", torch.get_autocast_dtype(place.type)) if casting else nullcontext():
            return self._put(func(*args, **kwargs), place)

    def _place(self, tensor):
        if tensor.is_meta or tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
            return tensor.device
        return self._places.get(StorageWeakRef(tensor.untyped_storage()), HOST)

    def _put(self, result, place):
        for tensor in tensors_in(result) if place.type in ("cuda", "mps") else ():
            if place.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            self._places[StorageWeakRef(tensor.untyped_storage())] = place
        return result

    def _result_place(self, name, args, kwargs):
        given = tensors_in((args, kwargs))
        asked = kwargs.get("device") or (self.default if name in FACTORIES else None)
        if asked is not None:
            place = numbered(asked)
            if place.type != "meta":
                kwargs["device"] = HOST
            if place.type in ("cuda", "mps") and kwargs.get("generator") is not None:
                raise RuntimeError(f"a generator on the CPU cannot fill a tensor on {place}")
            return place
        if name in ("__getitem__", "__setitem__") and self._place(args[0]) != HOST:
            given = tensors_in((args[0], args[2:]))  # Indices may be on the host.
        overwritten = given[0] if given and name.endswith("_") and not name.endswith("__") else None
        # A single number on the host mixes with anything.
        places = {self._place(t) for t in given if t.ndim or t is overwritten or self._place(t) != HOST}
        if len(places) > 1:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, places))}")
        return places.pop() if places else HOST

    def _move(self, name, args, kwargs):
        tensor, *options = args
        here = self._place(tensor)
        there, dtype = kwargs.pop("device", None) or here, kwargs.pop("dtype", None)
        for option in [name] if name in ("cpu", "cuda") else options:
            if isinstance(option, torch.Tensor):
                there, dtype = self._place(option), option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, (str, torch.device)):
                there = option
        there = numbered(there)
        self.reads += here != HOST and there == HOST
        kwargs["copy"] = kwargs.get("copy", False) or there != here
        return self._put(tensor.to(there if there.type == "meta" else HOST, dtype, **kwargs), there)

    @staticmethod
    def _rounds(name):
        cudnn = torch.backends.cudnn
        if name.startswith("conv") and name.endswith("d"):
            return cudnn.enabled and allows_tf32(getattr(cudnn, "conv", cudnn))
        return name == "linear" and allows_tf32(torch.backends.cuda.matmul)

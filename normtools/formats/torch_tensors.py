"""Recognise the calls by which a pickle rebuilds its tensors and numpy arrays."""

import math
from typing import Any

from normtools.errors import CheckpointError
from normtools.formats.storage import (
    DTYPES,
    Packed,
    Place,
    StoredTensor,
    are_sizes,
    contiguous_strides,
    in_memory,
    tensor_at,
    undecoded,
)
from normtools.formats.torch_archive import Archive, TypedStorage, read_archive
from normtools.formats.unpickling import Global, Instance, Reference

MAX_EXPANDED_VALUES = 2**22  # For a view that repeats values, and so costs more to read than it does to store.
_MOST_WRAPPERS = 8
_NUMPY_DTYPES = {
    "b1": "bool",
    **{f"f{width}": f"float{8 * width}" for width in (2, 4, 8)},
    **{f"i{width}": f"int{8 * width}" for width in (1, 2, 4, 8)},
    **{f"u{width}": f"uint{8 * width}" for width in (1, 2, 4, 8)},
}


def tensor_in(archive: Archive, value: object, depth: int = 0) -> StoredTensor | None:
    """Return the tensor that a pickled value describes, or None if it is no tensor."""
    match value:
        case Instance(maker=Global(module=module, name=name), args=args) if module.startswith("torch._"):
            if depth > _MOST_WRAPPERS:
                raise _damaged(archive)
            return _rebuilt(archive, name.removeprefix("_rebuild_"), args, depth + 1)
        case Instance(maker=Global(module=module)) if archive.plain and module.startswith("numpy."):
            place = _array_place(archive, value)
            return tensor_at(place) if place else None
    return None


def _rebuilt(archive: Archive, kind: str, args: tuple[Any, ...], depth: int) -> StoredTensor | None:
    def inner(value: object) -> Any:
        return tensor_in(archive, value, depth) or value

    match kind, args:
        case "tensor_v2", [_, _, shape, _, _, _, dict() as flags] if flags and are_sizes(shape):
            return undecoded(tuple(shape), "unknown", Packed("conjugated or negated"))
        case (("tensor" | "tensor_v2"), [storage, offset, shape, strides, *_]):
            return tensor_at(_place(archive, storage, offset, shape, strides))
        case "tensor_v3", [storage, offset, shape, strides, _, _, Global(name=dtype), *_] if dtype in DTYPES:
            return tensor_at(_place(archive, storage, offset, shape, strides, dtype))
        case (("parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor"), [data, *_]):
            return tensor_in(archive, data, depth)
        case (("device_tensor_from_numpy" | "xla_tensor"), [array, Global(name=dtype), *_]) if dtype in DTYPES:
            if (place := _array_place(archive, array)) is None:
                raise CheckpointError(
                    f"{archive.path} holds a tensor from an XLA device in a form that cannot be read; "
                    "move the model to the CPU and save it again"
                )
            values = tensor_at(place)  # float32 for bfloat16, which numpy lacks.
            return values._replace(dtype=dtype, place=Packed("numpy", (values,)))
        case (("from_type" | "from_type_v2"), [function, _, tuple() as arguments, *_]):  # A subclass, or attributes.
            return tensor_in(archive, Instance(function, arguments), depth)
        case "qtensor", [storage, offset, shape, strides, [_, *parameters], *_] if len(parameters) < 4:
            place = _place(archive, storage, offset, shape, strides)
            parts = (tensor_at(place), *map(inner, parameters))
            return undecoded(place.shape, f"q{place.dtype}", Packed("quantised", parts))
        case "sparse_tensor", [Instance(args=[str() as layout]), tuple() as data] if len(data) < 5:
            shape = next((n.args[0] for n in data if isinstance(n, Instance) and len(n.args) == 1), None)
            if shape is None or not are_sizes(shape):
                raise _damaged(archive)
            parts = tuple(part for part in map(inner, data) if isinstance(part, StoredTensor))
            return undecoded(tuple(shape), "sparse", Packed(layout.removeprefix("torch."), parts))
        case "meta_tensor_no_storage", [Global(name=dtype), shape, *_] if are_sizes(shape):
            return undecoded(tuple(shape), dtype, Packed("meta"))
        case (("tensor_v3" | "wrapper_subclass"), [_, _, shape, *_]) if are_sizes(shape):
            return undecoded(tuple(shape), "unknown", Packed("subclassed or packed"))
    return None


def _place(archive: Archive, reference: Any, offset: Any, shape: Any, strides: Any, dtype: str | None = None) -> Place:
    typed = _storage(archive, reference)
    if typed is None or not all(map(are_sizes, (shape, strides, [offset]))) or len(shape) != len(strides):
        raise _damaged(archive)
    place = Place(typed.storage, dtype or typed.dtype, tuple(shape), typed.offset + offset, tuple(strides))
    most = max(typed.storage.size // DTYPES[place.dtype][0], MAX_EXPANDED_VALUES)
    if place.span.stop > typed.storage.size or math.prod(shape) > most:
        raise _damaged(archive)
    return place


def _storage(archive: Archive, value: object) -> TypedStorage | None:
    """Return the storage that a value stands for. In a plain pickle, each is a small torch file of its own."""
    match value:
        case Reference():
            return archive.storages.get(value)
        case Instance(maker=Global(name="_load_from_bytes"), args=[argument]):
            if not isinstance(raw := _bytes(argument), (bytes, str)):
                return None
            if raw not in archive.storages:
                inner = read_archive(in_memory(archive.path, raw))
                if len(inner.storages) != 1:
                    return None
                (archive.storages[raw],) = inner.storages.values()
            return archive.storages[raw]
    return None


def _bytes(value: object) -> object:
    """Return the Latin-1 text from which protocols before 3 make bytes by a call, or else the value itself."""
    if isinstance(value, Instance):
        return value.args[0] if value.args else b""
    return value


def _array_place(archive: Archive, array: object) -> Place | None:
    """Return the place of a numpy array's values in the pickle. None for anything but an array of real numbers."""
    axes = None
    match array:
        case Instance(state=[_, shape, dtype, fortran, raw]):
            pass
        case Instance(maker=Global(name="_frombuffer"), args=[raw, dtype, shape, order, *rest]):  # Protocol 5.
            fortran, axes = order == "F", rest[0] if rest and order == "K" else None
        case _:
            return None
    match dtype:
        case Instance(args=[str() as code, *_], state=[_, byte_order, *_]) if code in _NUMPY_DTYPES:
            pass
        case _:
            return None
    if not are_sizes(shape) or not isinstance(raw := _bytes(raw), (bytes, bytearray, str)):
        raise _damaged(archive)
    strides = contiguous_strides(shape[::-1])[::-1] if fortran else contiguous_strides(shape)
    if axes is not None:
        if not are_sizes(axes) or sorted(axes) != list(range(len(shape))):
            raise _damaged(archive)
        shape, strides = [shape[axis] for axis in axes], tuple(strides[axis] for axis in axes)
    storage = in_memory(archive.path, raw)._replace(big_endian=byte_order == ">")
    place = Place(storage, _NUMPY_DTYPES[code], tuple(shape), 0, strides)
    if place.span.stop != storage.size:
        raise _damaged(archive)
    return place


def _damaged(archive: Archive) -> CheckpointError:
    return CheckpointError(
        f"{archive.path} is damaged: a tensor's shape or offset does not fit its storage; download or save it again"
    )

"""Find the sets of weights in a torch file: state dicts and pickled modules, wherever a trainer has put them."""

import re
from functools import cache, partial
from typing import Any

from normtools.errors import CheckpointError
from normtools.formats.keys import join
from normtools.formats.storage import StoredTensor
from normtools.formats.torch_archive import PLAIN_PICKLE, Archive, NoWeights
from normtools.formats.torch_tensors import tensor_in
from normtools.formats.unpickling import MAX_NESTING, Global, Instance, as_mapping, attributes, class_of
from normtools.formats.weight_sets import PREFERRED, PickledModule, Weights

MAX_PLACES = 1_000_000  # An object that is held in two places counts twice.
MAX_NAME_LENGTH = 4_096
_DEEPEST = 3
_NOT_WEIGHTS = re.compile(
    r"optim(?!i[sz]ed)|sched|(?<![a-z])(grad)?scaler|(?<![a-z])rng|callbacks|loops|hyper_param", re.I
)


def find_weights(archive: Archive) -> list[Weights]:
    """Return the file's sets of weights, the likeliest first.

    Lists and other objects are searched only if no mapping leads to any weights. In a plain pickle they never are,
    since any object may hold numpy arrays.
    """
    found = _Search(archive, False).at(archive.content, ())
    if archive.plain:
        if not found or any(each.modules for each in found):
            raise NoWeights(f"{archive.path} {PLAIN_PICKLE}")
    elif all(len(each.tensors) == 1 for each in found):  # Perhaps only a score.
        found = _Search(archive, True).at(archive.content, ()) or found
    if not found:
        raise NoWeights(f"{archive.path} holds no state dict; save model.state_dict() to it")
    return sorted(found, key=lambda each: PREFERRED.index(each.name) if each.name in PREFERRED else len(PREFERRED))


def _uncompiled(value: Any) -> Any:
    match value:
        case Instance(maker=Global(name="OptimizedModule"), args=[module, *_]):
            return module
    return value


def _is_module(value: object) -> bool:
    return {"_modules", "_parameters"} <= attributes(value).keys()


class _Search:
    """Searches a pickle's content for weights: through mappings, or with `everywhere` through any object."""

    def __init__(self, archive: Archive, everywhere: bool) -> None:
        self._archive, self._everywhere, self._places = archive, everywhere, 0
        # One tensor or name may be held in a million places, so each is looked at once.
        self._rebuilt = cache(partial(tensor_in, archive))
        self._is_excluded = cache(_NOT_WEIGHTS.search)

    def at(self, value: Any, route: tuple[str | int, ...]) -> list[Weights]:
        if _is_module(value := _uncompiled(value)):
            weights = self._module(value, route)
            return [weights] if weights.tensors else []
        if len(route) > _DEEPEST:
            return []
        own: dict[str, StoredTensor] = {}
        found: list[Weights] = []
        for key, item in self._parts(value):
            if (tensor := self._tensor(item)) is not None:
                own |= {key: tensor} if isinstance(key, str) else {}
            elif not self._is_excluded(str(key)):
                found += self.at(item, (*route, key))
        # A score or a random state beside the weights is no model.
        most = max((len(each.tensors) for each in found), default=0)
        return [Weights(route, own)] if len(own) > most and as_mapping(value) else found

    def _tensor(self, value: object) -> StoredTensor | None:
        return self._rebuilt(value) if isinstance(value, Instance) else None

    def _parts(self, value: Any) -> list[tuple[Any, Any]]:
        if not self._everywhere:
            return list(self._named(value).items())
        entries = as_mapping(value) or attributes(value)
        if not entries:
            items = value.args if isinstance(value, Instance) else value  # As a namedtuple is rebuilt.
            entries = dict(enumerate(items)) if isinstance(items, (list, tuple)) else {}
        self._count(1 + len(entries))
        return [(key, item) for key, item in entries.items() if type(key) in (str, int)]

    def _module(self, root: Instance, route: tuple[str | int, ...]) -> Weights:
        """Return a pickled module's tensors and submodules, in the order of state_dict()."""
        tensors: dict[str, StoredTensor] = {}
        modules, pending = {}, [("", root)]
        while pending:
            path, instance = pending.pop()
            if len(path) > MAX_NAME_LENGTH or path.count(".") > MAX_NESTING:
                raise self._over_limit("modules that hold themselves, or are nested without end")
            settings = self._named(attributes(instance))
            parameters = self._named(settings.get("_parameters"))
            held = parameters | self._named(settings.get("_buffers"))
            own = {name: t for name, value in held.items() if (t := self._tensor(value)) is not None}
            unsaved = self._names(settings.get("_non_persistent_buffers_set"))
            tensors |= {join(path, name): tensor for name, tensor in own.items() if name not in unsaved}
            children = {name: _uncompiled(child) for name, child in self._named(settings.get("_modules")).items()}
            children = {name: child for name, child in children.items() if _is_module(child)}
            classes = {name: class_of(child) for name, child in children.items()}
            cls = class_of(instance) or Global("", "Module")
            modules[path] = PickledModule(cls, settings, own, set(parameters), classes, id(instance))
            pending += [(join(path, name), child) for name, child in reversed(children.items())]
        return Weights(route, tensors, modules)

    def _named(self, value: object) -> dict[str, Any]:
        entries = as_mapping(value)
        self._count(1 + len(entries))
        return {key: item for key, item in entries.items() if type(key) is str and len(key) <= MAX_NAME_LENGTH}

    def _names(self, value: object) -> set[str]:
        """Return the strings in a pickled set. Before protocol 4, a set is pickled as a call on a list."""
        items = value.args[0] if isinstance(value, Instance) and value.args else value
        if not isinstance(items, list):
            return set()
        self._count(len(items))
        return {item for item in items if type(item) is str}

    def _count(self, places: int) -> None:
        self._places += places
        if self._places > MAX_PLACES:
            raise self._over_limit(f"more than {MAX_PLACES:,} places to look for weights in")

    def _over_limit(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._archive.path} is over a limit: it has {what}; save the state_dict() by itself")

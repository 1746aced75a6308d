"""Graphs from torch.export and torch.fx, whose layers may be only tensors and calls of operators."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx, nn

from normtools.formats import classes
from normtools.layers.operators import BATCH_NORMS, INFERENCE_ONLY, is_aten, operator_name
from normtools.reports.inspection import Kind

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(BATCH_NORMS, "batch"),
    **dict.fromkeys(("group_norm", "native_group_norm"), "group"),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), "layer"),
    "instance_norm": "instance",
    "rms_norm": "rms",
}


class GraphNorm(NamedTuple):
    """One call of a norm operator in a graph. `module` holds its statistics or weight."""

    module: nn.Module
    operator: str
    entry: classes.Entry
    training: bool | None
    momentum: float | None
    groups: int | None


def is_holder(module: nn.Module) -> bool:
    """Return True for a bare module that only holds tensors, as tracing leaves them. Its mode means nothing."""
    return type(module).forward is nn.Module.forward


def exported_graph(module: nn.Module) -> fx.Graph | None:
    graph = vars(module).get("_graph") or vars(module).get("graph")
    return graph if isinstance(graph, fx.Graph) and any(is_aten(node.target) for node in graph.nodes) else None


def graph_norms(model: nn.Module) -> Iterator[GraphNorm]:
    """Yield the norm calls in exported and traced graphs. One without tensors has no name, and is left out."""
    for module in model.modules():
        graph = module.graph if isinstance(module, fx.GraphModule) else exported_graph(module)
        for node in graph.nodes if graph else ():
            name = operator_name(node.target)
            given = _arguments(node, module) if name in _KINDS else {}
            tensor = given.get("running_mean") or given.get("weight")
            if tensor is None or tensor.op != "get_attr":
                continue
            rank = getattr(given["input"].meta.get("val"), "ndim", None)
            entry = replace(classes.USUAL[_KINDS[name]], rank=rank, eps=given.get("eps"), trusted=False)
            if isinstance(shape := given.get("normalized_shape", [0]), fx.Node) or len(shape) > 1:
                entry = replace(entry, reduces=None)
            yield GraphNorm(
                module.get_submodule(tensor.target.rpartition(".")[0]),
                f"{'aten' if is_aten(node.target) else 'F'}.{entry.kind}_norm",
                entry,
                False if name == INFERENCE_ONLY else given.get("training"),
                given.get("momentum"),
                given.get("num_groups") or given.get("group"),
            )


def _arguments(node: fx.Node, module: nn.Module) -> dict[str, Any]:
    """Return a call's arguments by name, with their defaults."""
    if schema := getattr(node.target, "_schema", None):  # torch 2.6 does not name the arguments of an aten operator.
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    normalized = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
    return normalized.kwargs if normalized else {}


def run_as_in_eval(module: nn.Module) -> None:
    """Inside a sandbox, make an exported graph run through the interpreter below."""
    vars(module)["train"] = lambda mode=True: module  # Its own raises, or rewrites the graph.
    if isinstance(module, fx.GraphModule):
        signature = inspect.signature(module.forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return _EvalInterpreter(module).run(*signature.bind(*args, **kwargs).args)

        vars(module)["forward"] = forward
        vars(forward)["__signature__"] = signature


class _EvalInterpreter(fx.Interpreter):
    """Turns off the training mode that export fixes in a graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # It would rewrite the messages of our own errors.

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = operator_name(target) if is_aten(target) else ""
        if name == "batch_norm" and args[3] is not None:
            args = (*args[:5], False, *args[6:])
        elif name.rstrip("_").endswith("dropout"):
            args = (*args[:2], False)
        return super().call_function(target, args, kwargs)

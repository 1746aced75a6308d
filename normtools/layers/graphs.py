"""Graphs from torch.export, whose layers are only buffers and calls of aten operators."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from normtools.layers.operators import BATCH_NORMS, INFERENCE_ONLY, is_aten, operator_name


class GraphNorm(NamedTuple):
    """One batch_norm node. `module` holds its statistics."""

    module: nn.Module
    rank: int | None
    training: bool
    momentum: float
    eps: float


def exported_graph(module: nn.Module) -> fx.Graph | None:
    graph = vars(module).get("_graph") or vars(module).get("graph")
    return graph if isinstance(graph, fx.Graph) and any(is_aten(node.target) for node in graph.nodes) else None


def graph_norms(model: nn.Module) -> Iterator[GraphNorm]:
    for module in model.modules():
        graph = exported_graph(module)
        for node in graph.nodes if graph else ():
            name = operator_name(node.target)
            if name not in BATCH_NORMS or not is_aten(node.target):
                continue
            x, _, _, mean, _, *settings = node.args
            training, momentum, eps = (False, *settings) if name == INFERENCE_ONLY else settings[:3]
            if getattr(mean, "op", None) == "get_attr":
                owner = module.get_submodule(mean.target.rpartition(".")[0])
                yield GraphNorm(owner, getattr(x.meta.get("val"), "ndim", None), training, momentum, eps)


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
    """Turns off the training mode that export fixes in a graph, and calls BatchNorm through torch's Python API.

    A pass may pause in a call of that API. Pausing in a call of torch.ops.aten would abort the process.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # It would rewrite the messages of our own errors.

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = operator_name(target) if is_aten(target) else ""
        if name == "batch_norm" and args[3] is not None:
            target, args = torch.batch_norm, (*args[:5], False, *args[6:])
        elif name == INFERENCE_ONLY:
            target, args = torch.native_batch_norm, (*args[:5], False, *args[5:])
        elif name.rstrip("_").endswith("dropout"):
            args = (*args[:2], False)
        return super().call_function(target, args, kwargs)

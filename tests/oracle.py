"""What every use of statistics receives in a plain eval run, in float64. It shares no code with normtools."""

import copy
from contextlib import ExitStack

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from support import Whitener


class Uses(TorchFunctionMode):
    """Collects, for each running mean or slice of one, the mean, the variance and inputs shaped (values, channels).

    With `update`, each use first stores the statistics of all that it has received so far.
    """

    def __init__(self, update):
        super().__init__()
        self.found, self._update = {}, update

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "batch_norm" in getattr(func, "__name__", ""):
            mean, var = args[1:3] if func is F.batch_norm else args[3:5]
            if mean is not None:
                self.add(mean, var, args[0].movedim(1, -1))
        return func(*args, **(kwargs or {}))

    def add(self, mean, var, x):
        inputs = self.found.setdefault((mean.data_ptr(), len(mean)), (mean, var, []))[2]
        inputs.append(x.flatten(0, -2).double())
        if self._update:
            mean.copy_(torch.cat(inputs).mean(0))
            var.copy_(torch.cat(inputs).var(0))


@torch.no_grad()
def uses(model, batches, update=False):
    with ExitStack() as stack:
        seen = stack.enter_context(Uses(update))
        for module in model.modules():
            if isinstance(module, Whitener):
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, args: seen.add(m.running_mean, m.running_var, args[0]))
                )
        for batch in batches:
            model(copy.deepcopy(batch))
    return list(seen.found.values())


def error(model, batches):
    """The worst channel of a model in eval mode: its mean in deviations, or its variance relatively."""
    gaps = []
    for mean, var, inputs in uses(model, batches):
        true_var, true_mean = torch.var_mean(torch.cat(inputs), 0)
        gaps += [(mean - true_mean).abs() / (true_var + 1e-5).sqrt(), (var - true_var).abs() / (true_var + 1e-5)]
    return torch.cat(gaps).nan_to_num(torch.inf).max().item()

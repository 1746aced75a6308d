"""Write new statistics into real layers, all or none."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from normtools.engine.moments import as_statistics
from normtools.errors import ModelError
from normtools.formats.keys import COUNTER
from normtools.layers.adapters import keep_statistics_in_adapters
from normtools.layers.catalog import own_tensor
from normtools.layers.history import mark_recalibrated, set_measured_values
from normtools.layers.operators import storage_of
from normtools.layers.walk import Norm
from normtools.reports.base import label
from normtools.reports.statistics import Shift
from normtools.running.transaction import transaction

Values = Mapping[Norm, Sequence[Tensor]]


def require_representable(norm: Norm, values: Sequence[Tensor]) -> None:
    for buffer, value in zip(norm.statistics, values, strict=True):
        if not value.to(buffer.dtype).isfinite().all():
            raise ModelError(
                f"a statistic of {label(norm.name)} is {float(value.abs().max()):.3g}, which overflows "
                f"{buffer.dtype}; keep the norm layers in float32, or use bfloat16"
            )
    if norm.eps == 0 and not (values[1].to(norm.statistics[1].dtype).float() >= torch.finfo(torch.float32).tiny).all():
        raise ModelError(
            f"{label(norm.name)} has an eps of 0 and would get a variance of 0, which gives NaN; set its eps to 1e-5"
        )


def shifts(new: Values, used: Mapping[Norm, Tensor] | None = None) -> list[Shift]:
    """Return the moves from what the layers hold now to the new values, over all channels or the `used` ones."""
    found = []
    for norm, values in new.items():
        channels = slice(None) if used is None else used[norm].cpu()
        before, after = (
            as_statistics(*(t.cpu().flatten()[channels] for t in pair)) for pair in (norm.statistics, values)
        )
        found.append(Shift(before, after, norm.eps))
    return found


def commit(
    model: nn.Module,
    new: Values,
    *,
    fresh: Collection[Norm],
    steps: Mapping[Norm, int],
    counts: Mapping[Norm, tuple[int | None, int | None]],
) -> None:
    """Write the means and variances into the real model.

    The `fresh` layers keep nothing of their old values, and `steps` adds to the batch counters.
    `counts` are the values per channel or the batches that they come from, by which `apply` pools them.
    """
    with transaction(model) as changes:
        for norm, values in new.items():
            for buffer, value in zip(norm.statistics, values, strict=True):
                changes.write(buffer, value)
            if norm in steps and (counter := own_tensor(norm.module, COUNTER)) is not None:
                changes.write(counter, counter + steps[norm])
            if norm in fresh:
                mark_recalibrated(norm.module)
            set_measured_values(norm.module, *counts.get(norm, (None, None)))
        if new:
            keep_statistics_in_adapters(model)


def overlapping(norms: Sequence[Norm]) -> list[Norm]:
    """Return the layers whose running mean shares only some of its memory with another's."""
    means = {norm: mean for norm in norms if (mean := norm.statistics[0]).is_contiguous() and storage_of(mean)}
    spans = {norm: (mean.data_ptr(), mean.data_ptr() + mean.nbytes) for norm, mean in means.items()}
    distinct = itertools.pairwise(sorted(set(spans.values())))
    clashes = {span for first, second in distinct if second[0] < first[1] for span in (first, second)}
    return [norm for norm, span in spans.items() if span in clashes]

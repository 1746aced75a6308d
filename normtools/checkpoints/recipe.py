"""Write Python that repeats a checkpoint's edits with torch alone. Names from the file appear only as literals."""

from collections.abc import Mapping

from normtools.errors import CheckpointError
from normtools.formats.checkpoint import open_edits
from normtools.formats.keys import COUNTER, STATISTICS, by_module
from normtools.formats.locate import Source
from normtools.formats.manifest import Edit
from normtools.reports.inspection import NormRecord

_HEAD = '''"""Call edit(model) on the original architecture, and then load the weights with load_state_dict."""

from torch import nn
'''

_HELPERS = {
    "replace": '''
def replace(model, name, new, without=()):
    """Put a layer wherever the old one is, on its device, and with any activation that it applied."""
    old = model.get_submodule(name)
    weights = [t for t in (*old.parameters(), *old.buffers(), *model.parameters()) if t.is_floating_point()]
    new.to(weights[0].device, weights[0].dtype).train(old.training)
    for tensor in without:
        setattr(new, tensor, None)
    if hasattr(old, "num_features"):
        new.num_features = old.num_features
    if hasattr(old, "act"):
        new.drop, new.act = getattr(old, "drop", nn.Identity()), old.act
        new.register_forward_hook(activate)
    for parent in list(model.modules()):
        for child in [child for child, module in parent._modules.items() if module is old]:
            setattr(parent, child, new)
            if isinstance(parent, nn.TransformerEncoderLayer):  # Its fused kernel would still compute a LayerNorm.
                parent.activation_relu_or_gelu = 0
        if isinstance(parent, nn.TransformerEncoder) and old in parent.modules():
            parent.use_nested_tensor = False


def activate(layer, inputs, output):
    return layer.act(layer.drop(output))
''',
    "add_bias": """
def add_bias(model, name):
    layer = model.get_submodule(name)
    size = layer.weight.shape[1] * layer.groups if getattr(layer, "transposed", False) else len(layer.weight)
    layer.bias = nn.Parameter(layer.weight.new_zeros(size))
""",
    "ChannelLayerNorm": """
class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1).contiguous()
""",
    "ChannelRMSNorm": """
class ChannelRMSNorm(nn.LayerNorm):
    def forward(self, x):
        x = nn.functional.rms_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.eps)
        return (x if self.bias is None else x + self.bias).movedim(-1, 1).contiguous()
""",
    "BiasedRMSNorm": """
class BiasedRMSNorm(nn.LayerNorm):
    def forward(self, x):
        x = nn.functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        return x if self.bias is None else x + self.bias
""",
    "LastAxisBatchNorm": """
class LastAxisBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(x.shape)
""",
    "FrozenBatchNorm": """
class FrozenBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
""",
    "AnyRankBatchNorm": """
class AnyRankBatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, x):
        pass
""",
}
_OWN_CLASSES = tuple(name for name in _HELPERS if name.endswith("Norm"))
_TORCH_CLASSES = (
    *("LayerNorm", "RMSNorm", "SyncBatchNorm"),
    *(f"{kind}Norm{n}d" for kind in ("Batch", "Instance") for n in (1, 2, 3)),
)


def recipe(source: Source) -> str:
    """Return the source of a Python module whose `edit(model)` makes the file's edits."""
    manifest, weights = open_edits(source)
    if not manifest.edits:
        raise CheckpointError(f"{source} records no edits; its weights load into the original architecture")
    records, tensors = {norm.name: norm for norm in manifest.norms}, by_module(weights.tensors)
    chains: dict[str, list[Edit]] = {}
    for edit in manifest.edits:
        chains.setdefault(edit.layer, []).append(edit)
    lines: list[str] = []
    used: set[str] = set()
    for name, chain in chains.items():
        last = next((edit for edit in reversed(chain) if edit.op != "fold_affine"), chain[-1])
        if last.op == "fold_affine":
            lines.append(f"# The weight and bias of {name!a} were folded into the next layers. Its code stays.")
        elif last.op == "out_of_place":
            lines.append(f"model.get_submodule({name!a}).inplace = False")
        elif last.op == "add_bias":
            lines.append(f"add_bias(model, {name!a})")
            used.add("add_bias")
        elif last.op == "fold":
            lines.append(f"replace(model, {name!a}, nn.Identity())")
            used.add("replace")
        elif name in records:
            cls, call = _constructor(records[name], source)
            absent = _absent(records[name], tensors.get(manifest.published.get(name, name), tensors.get(name)))
            lines.append(f"replace(model, {name!a}, {call}{f', without={absent!a}' if absent else ''})")
            lines += [f"model.get_submodule({name!a}).requires_grad_(False)"] if last.parameters else []
            used |= {"replace", cls}
        else:
            raise _malformed(source, name)
    body = "".join(f"    {line}\n" for line in lines)
    helpers = "".join(f"\n{code}" for helper, code in _HELPERS.items() if helper in used)
    return f"{_HEAD}\n\ndef edit(model):\n{body}    return model\n{helpers}"


def _constructor(norm: NormRecord, source: Source) -> tuple[str, str]:
    """Return a norm's class name and the code that builds it. Only numbers come from the file."""
    cls, eps = (norm.class_name or "").removesuffix("Act"), f"eps={norm.eps!r}"
    if norm.channels is None or norm.eps is None:
        raise _malformed(source, norm.name)
    if cls in ("GroupNorm", "InstanceNorm"):
        return cls, f"nn.GroupNorm({norm.groups or norm.channels:d}, {norm.channels:d}, {eps})"
    if cls not in (*_OWN_CLASSES, *_TORCH_CLASSES):
        raise _malformed(source, norm.name)
    more = ", affine=True" if norm.kind == "instance" else ""
    more += f", momentum={norm.momentum!r}" if norm.kind == "batch" and norm.momentum != 0.1 else ""
    return cls, f"{'nn.' if cls in _TORCH_CLASSES else ''}{cls}({norm.channels:d}, {eps}{more})"


def _absent(norm: NormRecord, own: Mapping[str, object] | None) -> list[str]:
    """Return the names of the tensors that the norm's class creates but the saved layer lacks."""
    made = ("weight", "bias", *((*STATISTICS, COUNTER) if norm.kind in ("batch", "frozen_batch") else ()))
    return [name for name in made if name not in (own or {})]


def _malformed(source: Source, name: str) -> CheckpointError:
    return CheckpointError(f"{source} does not say what {name} has become; load it with nt.load and save it again")

"""Edits of the norms in transformers: folding their weights, and swapping them for RMSNorm or BatchNorm."""

import copy
from functools import partial

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from timm.layers import LayerNorm2d
from torch import nn
from torch.nn import functional as F

import normtools as nt
from encoders import WIDTH, Encoder, sequences, torch_encoder, with_random_affines
from support import DEVICES, Net, outputs, pictures, precision, unchanged
from text_models import tiny_t5

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
to_rms = partial(nt.swap, to="rms", source="layer")
to_batch = partial(nt.swap, to="batch", source="layer")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def reasons(report):
    return {each.name: each.reason for each in report.skipped}


def kinds(model):
    return {layer.kind for layer in nt.inspect(model).layers}


class OnePlusRMS(nn.Module):
    """Scales by 1 + weight, as Gemma's norm does."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.weight)


def gpt2(tied=True):
    sizes = {"vocab_size": 30, "n_positions": 8, "n_embd": WIDTH, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=tied, bos_token_id=0, eos_token_id=0)
    return with_random_affines(transformers.GPT2LMHeadModel(config))


def vit(**options):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": WIDTH, "depth": 2, "num_heads": 2, "num_classes": 5}
    return with_random_affines(timm.models.VisionTransformer(**sizes, **options))


TOKENS = partial(torch.randint, 30, (3, 6))
PRE_NORM = {
    "own": (Encoder, sequences),
    "torch": (torch_encoder, sequences),
    "timm": (partial(vit, init_values=0.1, proj_drop_rate=0.1), partial(pictures, 3, 8)),
    "transformers": (partial(gpt2, tied=False), TOKENS),
}
every_pre_norm_network = pytest.mark.parametrize(("build", "draw"), PRE_NORM.values(), ids=PRE_NORM)


def logits(model, x):
    return getattr(output := outputs(model, x), "logits", output)


@every_pre_norm_network
def test_affines_fold_and_leave_plain_norms(build, draw):
    model, x = build(), draw()
    before = logits(model, x)
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    report = nt.fold(model, draw(), affine=True)
    assert len(report.layers) == len(norms) and not report.skipped
    assert all((norm.weight == 1).all() and not norm.bias.any() for norm in norms)
    assert_close(logits(model, x), before)


@pytest.mark.parametrize("norm", [nn.RMSNorm, OnePlusRMS])
def test_the_weight_of_an_rms_norm_folds_without_adding_a_bias(norm):
    model, x = Encoder(norm), sequences()
    model.head.bias = None
    before, z = outputs(model, x), torch.randn(3, WIDTH)
    assert len(nt.fold(model, sequences(), affine=True).layers) == 3
    assert model.head.bias is None
    assert_close(model.last(z), F.rms_norm(z, [WIDTH], eps=1e-6))
    assert_close(outputs(model, x), before)


def test_affines_fold_beside_batch_norms_and_over_channels():
    layers = [nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), LayerNorm2d(6), nn.Conv2d(6, 6, 2, bias=False), LayerNorm2d(6)]
    model, x = with_random_affines(nn.Sequential(*layers, nn.Conv2d(6, 2, 3, padding=1))), pictures(4)
    before = outputs(model, x)
    assert [layer.name for layer in nt.fold(copy.deepcopy(model), x).layers] == ["1"]
    assert [layer.name for layer in nt.fold(copy.deepcopy(model), x, affine=True, layers="2").layers] == ["2"]
    report = nt.fold(model, x, affine=True)
    assert [layer.into for layer in report.layers] == ["0", "3"] and "pads" in reasons(report)["4"]
    assert_close(outputs(model, x), before)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.linear(self.norm(x).transpose(1, 2)), "another axis"),
        (lambda self, x: self.linear(self.norm(x)) + self.linear(x), "also used without"),
        (lambda self, x: (self.linear(y := self.norm(x)), y), "returns or stores"),
        (lambda self, x: self.linear(self.norm(x).relu()), "relu"),
        (lambda self, x: self.linear(y := self.norm(x)) + y, "post-norm"),
    ],
)
def test_an_affine_stays_unless_linear_layers_alone_take_it(forward, reason):
    model = with_random_affines(Net(forward, norm=nn.LayerNorm(WIDTH), linear=nn.Linear(WIDTH, WIDTH)))
    x = torch.randn(2, WIDTH, WIDTH)
    with unchanged(model):
        assert reason in reasons(nt.fold(model, x, affine=True))["norm"]


def test_tied_weights_stay_and_the_library_opens_the_result():
    model, x = gpt2(), TOKENS()
    before, embedding = logits(model, x), model.lm_head.weight.clone()
    report = nt.fold(model, TOKENS(), affine=True)
    assert len(report.layers) == 4 and "tied" in reasons(report)["transformer.ln_f"]
    assert model.transformer.wte.weight.equal(embedding)
    nt.save(model, "folded")
    assert (loaded := nt.load("folded")).lm_head.weight is loaded.transformer.wte.weight
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained("folded"), x), before)


@pytest.mark.parametrize(
    ("edit", "remedy"), [(nt.fold, "--affine"), (lambda m, x: nt.swap(m, "rms"), "--source layer")]
)
def test_layer_norms_are_edited_only_on_request(edit, remedy):
    model, x = Encoder(), sequences()
    with unchanged(model), pytest.raises(nt.ModelError, match=remedy):
        edit(model, x)


@every_pre_norm_network
def test_a_pre_norm_network_takes_rms_norms_exactly(build, draw):
    model, x = build(), draw()
    before = logits(model, x)
    report = to_rms(model, example=draw())
    assert kinds(model) == {"rms"} and report.outcome == "same" and report.agreement.relative_error < 1e-5
    assert_close(logits(model, x), before)


@pytest.mark.parametrize("device", DEVICES)
def test_data_changes_nothing_in_an_exact_swap(device):
    model, x = Encoder(), sequences()
    before, weight = outputs(model, x), model.last.weight.clone()
    with precision():
        report = to_rms(model, data=sequences(20), distill=3, device=device)
    assert not report.fitted and not report.curve and model.last.weight.equal(weight)
    assert_close(outputs(model, x), before)


def test_an_example_of_zeros_does_not_pass_for_centred():
    model, x = Encoder(), sequences()
    before = outputs(model, x)
    to_rms(model, example=torch.zeros(1, 3, 5))
    assert_close(outputs(model, x), before)


def test_after_a_fold_the_rms_norms_are_torchs_own():
    model, x = Encoder(), sequences()
    before = outputs(model, x)
    nt.fold(model, x, affine=True)
    assert {layer.after for layer in to_rms(model, example=x).layers} == {"RMSNorm"}
    assert_close(outputs(model, x), before)


def test_only_what_writes_to_the_selected_norms_is_centred():
    model, x = Encoder(), sequences()
    before, old = outputs(model, x), copy.deepcopy(model.state_dict())
    to_rms(model, example=x, layers="blocks.0")
    changed = {name for name, tensor in model.state_dict().items() if not tensor.equal(old[name])}
    assert changed == {"embed.weight", "embed.bias", "positions"}
    assert_close(outputs(model, x), before)


def test_a_model_that_shares_the_blocks_keeps_its_outputs():
    model, x = Encoder(), sequences()
    other = nn.Sequential(nn.Linear(5, WIDTH), model.blocks)
    before = outputs(other, x)
    to_rms(model, example=x)
    assert outputs(other, x).equal(before)


def test_a_head_that_the_user_untied_loads_as_it_was_saved():
    model, x = gpt2(), TOKENS()
    before = logits(model, x)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    to_rms(model)
    nt.save(model, "untied.safetensors")
    assert_close(logits(nt.load("untied.safetensors"), x), before)


def test_a_folder_keeps_the_generation_config_and_the_tokenizer(run):
    tiny_t5("t5")
    transformers.GenerationConfig(decoder_start_token_id=0, num_beams=3, languages={"en": 4}).save_pretrained("t5")
    run("fold t5 --affine -o folded")
    run("fold t5 --affine -o folded.safetensors")
    for model in (transformers.AutoModelForSeq2SeqLM.from_pretrained("folded"), nt.load("folded.safetensors")):
        assert (model.generation_config.num_beams, model.generation_config.languages) == (3, {"en": 4})
    assert transformers.AutoTokenizer.from_pretrained("folded")("the cat")["input_ids"] == [3, 4]


def pruned():
    model = Encoder()
    model.embed.weight.data[::2, ::2] = 0
    return model


@pytest.mark.parametrize(
    ("build", "draw", "reason"), [(gpt2, TOKENS, "wte and lm_head.*tied"), (pruned, sequences, "pruned")]
)
def test_without_data_no_inexact_swap_is_made(build, draw, reason):
    model, x = build(), draw()
    with unchanged(model), pytest.raises(nt.ModelError, match=f"{reason}.*--data"):
        to_rms(model, example=x)


def post_norm():
    """Its embeddings have a norm of their own, as BERT's do."""
    model = Encoder(pre=False)
    model.blocks.insert(0, with_random_affines(nn.LayerNorm(WIDTH)))
    return model


def test_without_data_a_post_norm_network_swaps_only_its_first_norm():
    model, x = post_norm(), sequences()
    before, weight = outputs(model, x), model.blocks[1].down.weight.clone()
    report = to_rms(model, example=sequences())
    assert [layer.name for layer in report.layers] == ["blocks.0"] and "post-norm" in reasons(report)["last"]
    assert "leaves 3 LayerNorms" in report.evidence.reason and model.blocks[1].down.weight.equal(weight)
    assert_close(outputs(model, x), before)


def features(model, name, x):
    """The outputs of one layer, as rows of features."""
    seen = []
    with model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2])):
        outputs(model, x)
    return seen[0].flatten(0, 1)


def assert_same_moments(model, original, name, x):
    new, old = features(model, name, x), features(original, name, x)
    assert ((new.mean(0) - old.mean(0)).abs() < 0.1 * old.std(0)).all()
    torch.testing.assert_close(new.std(0), old.std(0), rtol=0.1, atol=0)


def test_with_data_a_post_norm_network_is_fitted_and_judged():
    model, x = post_norm(), sequences(100)
    original = copy.deepcopy(model)
    report = to_rms(model, data=x)
    assert kinds(model) == {"rms"} and report.fitted and report.evidence.samples
    assert [layer.note is not None and "post-norm" in layer.note for layer in report.layers] == [False] + [True] * 3
    assert_close(features(model, "blocks.0", x), features(original, "blocks.0", x))
    assert_same_moments(model, original, "last", x)


def test_a_fit_on_uneven_batches_does_not_spoil_a_swap_that_is_nearly_exact():
    model, x = gpt2(), TOKENS()
    embedding = model.transformer.wte.weight.data
    embedding -= 0.98 * embedding.mean(1, keepdim=True)
    before = logits(model, x)
    assert to_rms(model, data=[torch.randint(30, (2, 2 + i % 7)) for i in range(14)]).fitted
    assert (logits(model, x) - before).norm() < 0.01 * before.norm()


@pytest.mark.parametrize(
    ("norm", "source", "device"),
    [
        (nn.LayerNorm, "layer", "cuda"),
        (partial(nn.LayerNorm, elementwise_affine=False), "layer", "cpu"),
        (partial(nn.RMSNorm, eps=1e-6), "rms", "cpu"),
    ],
)
def test_fixed_statistics_are_per_feature_and_then_fold(norm, source, device):
    model, x = Encoder(norm), sequences(100)
    original = copy.deepcopy(model)
    with precision():
        nt.swap(model, "batch", source=source, data=x, device=device)
    assert kinds(model) == {"batch"}
    assert_same_moments(model, original, "last", x)
    before = outputs(model, short := sequences(3, 5))
    assert len(nt.fold(model, x[:2]).layers) == 3 and not kinds(model)
    assert_close(outputs(model, short), before)


def test_embeddings_that_fixed_statistics_ruin_are_called_worse():
    model, x = nn.Sequential(nn.Linear(5, WIDTH, bias=False), nn.LayerNorm(WIDTH), nn.Flatten()), sequences(100) - 0.5
    assert to_batch(copy.deepcopy(model).append(nn.Tanh()), data=x).outcome == "unknown"
    x[:, 0] *= 1000  # One huge token sets the scale, and all others vanish.
    assert to_batch(model.append(nn.Tanh()), data=x).outcome == "worse"


@pytest.mark.parametrize("norm_first", [True, False])
def test_torchs_fused_encoder_really_calls_the_new_layers(norm_first):
    model, x = torch_encoder(norm_first), sequences(20)
    padding = torch.arange(WIDTH) >= torch.randint(5, WIDTH, (20, 1))
    to_batch(model, data=[(x, padding)], forward=lambda m, b: m[2](m[1](m[0](b[0]), src_key_padding_mask=b[1])))
    with_gradients = model[1](model[0](x), src_key_padding_mask=padding)  # These rule out the fused kernel.
    with torch.no_grad():
        assert_close(model[1](model[0](x), src_key_padding_mask=padding), with_gradients)


def test_padding_counts_neither_in_the_statistics_nor_in_the_errors():
    model, x = Encoder(), sequences(40)
    real = torch.arange(WIDTH) < torch.randint(6, 9, (40, 1))
    padded = x.where(real[..., None], 100)
    report = to_batch(model, data=[(padded, real)], forward=lambda m, b: m(b[0]), mask=lambda b: b[1])
    assert max(layer.error for layer in report.layers) < 1


def test_the_new_batch_norms_recalibrate_and_refuse_edits_of_another_axis():
    model, x = Encoder(), sequences(20)
    to_batch(model, data=x)
    nt.recalibrate(model, 2 * x, method="exact")
    assert_close(
        model.blocks[0].norm.running_mean, features(model, "embed", 2 * x).mean(0) + model.positions[0].mean(0)
    )
    assert not [finding for finding in nt.inspect(model, example=x).findings if finding.code == "catalog-mismatch"]
    with unchanged(model):
        assert all("last axis" in reasons(edit(model))["last"] for edit in (nt.freeze, nt.sync, nt.swap))


STEPS = {
    "affine": lambda model, x: nt.fold(model, x, affine=True),
    "rms": lambda model, x: to_rms(model, example=x),
    "batch": lambda model, x: to_batch(model, data=x),
    "fold": nt.fold,
}


@pytest.mark.parametrize("steps", ["affine", "rms", "affine rms", "rms affine", "batch", "batch fold"])
def test_edits_reload_and_have_a_recipe(steps, run):
    model, x = torch_encoder(), sequences(10)
    for step in steps.split():
        STEPS[step](model, x)
    nt.save(model, "edited.safetensors")
    code, names = run("recipe edited.safetensors").stdout, {}
    exec(code, names)
    plain = names["edit"](torch_encoder())
    plain.load_state_dict(load_file("edited.safetensors"))
    assert "'1.layers.1.norm2'" in code
    for rebuilt in (plain, nt.load("edited.safetensors", model=torch_encoder())):
        assert_close(outputs(rebuilt, x), model(x))
    assert {layer.kind for layer in nt.inspect("edited.safetensors").layers} == kinds(model)


@pytest.mark.parametrize("step", ["rms", "batch"])
def test_the_new_layers_trace_script_and_export(step):
    model, x = nn.Sequential(nn.Linear(5, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)), sequences(10)
    STEPS[step](with_random_affines(model), x)
    exported = torch.export.export(model, (x,)).module()
    for converted in (torch.fx.symbolic_trace(model), torch.jit.script(model), exported):
        assert_close(converted(x), model(x))


def test_the_new_layers_export_to_onnx():
    from onnx.reference import ReferenceEvaluator

    model, x = Encoder(), sequences(10)
    nt.fold(model, x, affine=True, layers="blocks.0")
    to_rms(model, example=x, layers="blocks")
    to_batch(model, data=x)
    assert len({type(model.get_submodule(name)) for name in ("blocks.0.norm", "blocks.1.norm", "last")}) == 3
    graph = torch.onnx.export(model, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
    assert_close(torch.from_numpy(ReferenceEvaluator(graph).run(None, {"x": x.numpy()})[0]), outputs(model, x))


def test_the_commands_convert_a_model_that_then_opens_again(run):
    model, x = gpt2(tied=False), TOKENS()
    model.save_pretrained("gpt")
    run("fold gpt --affine -o folded.safetensors")
    run("swap folded.safetensors --source layer --to rms --check -o rms.safetensors")
    loaded = nt.load("rms.safetensors")
    assert type(loaded.transformer.ln_f) is nn.RMSNorm
    assert_close(logits(loaded, x), logits(model, x))
    assert "rms or batch" in run("swap gpt --source layer -o no.safetensors", status=1).stderr

"""Self-supervised and pruned checkpoints, laid out as their projects save them."""

import copy
import re
import warnings
from functools import partial

import pytest
import timm
import torch
import torchvision
from torch import nn

import normtools as nt
from support import assert_exact, outputs, pictures, randomised, tiny_timm, write_images

pytestmark = pytest.mark.filterwarnings("ignore::normtools.NormToolsWarning")
SHUFFLENET = "torchvision:shufflenet_v2_x0_5"


def network(arch):
    if arch.startswith("torchvision:"):
        return randomised(torchvision.models.get_model(arch.removeprefix("torchvision:"))).eval()
    return tiny_timm(arch)


def mlp(width=8):
    return randomised(nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)))


def with_head(net, head, name="fc"):
    net = copy.deepcopy(net)
    net.set_submodule(name, head)
    return net


def state(prefix="", **parts):
    return nn.ModuleDict(parts).state_dict(prefix=prefix)


def moco(net, other):
    encoders = state("module.", encoder_q=with_head(net, mlp()), encoder_k=with_head(other, mlp()))
    return {"state_dict": encoders | {"module.queue": torch.randn(4, 16)}}, "encoder_q."


def simclr(net, other):
    return {"state_dict": state(backbone=with_head(net, mlp()))}, None


def solo_learn(net, other):
    net, other = (with_head(each, nn.Identity()) for each in (net, other))
    return {"state_dict": state(backbone=net, momentum_backbone=other, fc=nn.Linear(8, 3))}, "backbone."


def lightly(net, other):
    net, other = (nn.Sequential(*list(each.children())[:-1]) for each in (net, other))
    return {"state_dict": state(backbone=net, backbone_momentum=other, projection_head=mlp())}, "backbone."


def byol_pytorch(net, other):
    net, other = (with_head(each, nn.Identity()) for each in (net, other))
    online, target = (nn.ModuleDict({"net": each, "projector": mlp()}) for each in (net, other))
    return {"state_dict": state(net=net, online_encoder=online, target_encoder=target)}, "online_encoder.net."


def dino(net, other):
    net, other = (with_head(each, nn.Identity()) for each in (net, other))
    return {
        "student": state("module.", backbone=other, head=mlp()),
        "teacher": state(backbone=net, head=mlp()),
    }, "teacher"


@pytest.mark.parametrize(
    ("arch", "layout"),
    [("test_resnet", each) for each in (moco, simclr, solo_learn, lightly, byol_pytorch, dino)] + [(SHUFFLENET, moco)],
)
def test_a_backbone_loads_and_goes_back_into_its_file(arch, layout):
    net, x = network(arch), pictures(8, 32)
    content, weights = layout(net, network(arch))
    torch.save(content | {"epoch": 7}, "old.pth")
    with pytest.warns(nt.NormToolsWarning, match="returns features"):
        model = nt.load("old.pth", arch=arch, weights=weights)
    assert torch.equal(outputs(model, x), outputs(with_head(net, nn.Identity()), x))
    model.get_buffer(next(key for key in model.state_dict() if key.endswith("running_mean"))).add_(1)
    (changed,) = nt.save(model, "new.pth", like="old.pth").changed
    content["teacher" if layout is dino else "state_dict"][changed].add_(1)
    torch.testing.assert_close(torch.load("new.pth"), content | {"epoch": 7}, rtol=0, atol=0)
    nt.save(model, "ours.safetensors")
    for again in (nt.load("new.pth", arch=arch, weights=weights), nt.load("ours.safetensors")):
        assert torch.equal(outputs(again, x), outputs(model, x))


@pytest.mark.parametrize("sets", [["state_dict"], ["student", "teacher"]])
def test_every_suggested_prefix_loads_its_own_copy(sets):
    nets = {name: {side: tiny_timm() for side in ("q", "k", "m")} for name in sets}
    torch.save({name: state("module.", **sides) for name, sides in nets.items()}, "all.pth")
    with pytest.raises(nt.CheckpointError) as caught:
        nt.load("all.pth", arch="test_resnet", weights=sets[-1])
    suggested = re.search("under (.*?);", str(caught.value)).group(1).split(", ")
    assert len(suggested) == 3
    for prefix in suggested:
        loaded = nt.load("all.pth", arch="test_resnet", weights=prefix)
        assert torch.equal(loaded.fc.weight, nets[sets[-1]][prefix[-2]].fc.weight)
    loaded.bn1.running_mean += 1
    assert nt.save(loaded, "new.pth", like="all.pth").changed == (f"module.{prefix[-2]}.bn1.running_mean",)
    assert torch.equal(
        torch.load("new.pth")[sets[-1]][f"module.{prefix[-2]}.bn1.running_mean"], loaded.bn1.running_mean
    )


def test_a_prefix_in_two_state_dicts_needs_a_choice():
    torch.save(dino(tiny_timm(), tiny_timm())[0], "dino.pth")
    with pytest.raises(nt.CheckpointError, match=r"student\.backbone\., teacher\.backbone\."):
        nt.load("dino.pth", arch="test_resnet", weights="backbone.")


def test_a_prefix_without_its_wrapper_picks_a_pickled_module():
    pair = nn.ModuleDict({"q": mlp(), "k": mlp()})
    torch.save(nn.DataParallel(pair), "pair.pt")
    assert torch.equal(nt.load("pair.pt", weights="k.", trust_pickle=True)[0].weight, pair["k"][0].weight.cpu())


@pytest.mark.parametrize(("place", "head"), [("classifier.3", nn.Identity), ("classifier", mlp)])
def test_hidden_layers_of_a_classifier_stay_only_if_they_are_its_own(place, head):
    arch, x = "torchvision:mobilenet_v3_small", pictures(2, 32)
    net = network(arch)
    torch.save(with_head(net, head(), place).state_dict(), "net.pth")
    assert torch.equal(nt.load("net.pth", arch=arch)(x), outputs(with_head(net, nn.Identity(), place), x))


@pytest.mark.parametrize("arch", ["test_resnet", SHUFFLENET])
def test_a_classifier_behind_dropout_is_no_projection_head(arch):
    net = network(arch)
    torch.save(with_head(net, nn.Sequential(nn.Dropout(), net.fc)).state_dict(), "net.pth")
    with pytest.raises(nt.CheckpointError, match=r"fc\.1\.weight"):
        nt.load("net.pth", arch=arch)


def pruned(arch):
    """Return a network with narrower layers in one block, and for the ResNet in its last features too."""
    net = network(arch)
    if arch == "test_resnet":
        block = net.layer4[0]
        block.conv1, block.bn1 = nn.Conv2d(block.conv1.in_channels, 10, 3, 2, 1, bias=False), nn.BatchNorm2d(10)
        block.conv2, block.bn2 = nn.Conv2d(10, 20, 3, 1, 1, bias=False), nn.BatchNorm2d(20)
        block.downsample[1] = nn.Conv2d(block.conv1.in_channels, 20, 1, bias=False)
        block.downsample[2], net.fc = nn.BatchNorm2d(20), nn.Linear(20, 3)
    else:
        block, fused = net.blocks[3][0], partial(timm.layers.BatchNormAct2d, 10, act_layer=nn.SiLU)
        block.conv_pw, block.bn1 = nn.Conv2d(block.conv_pw.in_channels, 10, 1, bias=False), fused()
        block.conv_dw, block.bn2 = nn.Conv2d(10, 10, 3, 2, 1, groups=10, bias=False), fused()
        block.se.conv_reduce, block.se.conv_expand = nn.Conv2d(10, 2, 1), nn.Conv2d(2, 10, 1)
        block.conv_pwl = nn.Conv2d(10, block.conv_pwl.out_channels, 1, bias=False)
    return randomised(net).eval()


@pytest.mark.parametrize(("arch", "whole"), [("test_resnet", True), ("test_efficientnet", False)])
def test_a_pruned_network_loads_and_reopens_after_edits(arch, whole):
    net, x = pruned(arch), pictures(4, 32)
    torch.save(net if whole else net.state_dict(), "pruned.pth")
    with pytest.warns(nt.NormToolsWarning, match="as a pruned"):
        model = nt.load("pruned.pth", arch=arch)
    assert repr(model) == repr(net) and torch.equal(model(x), net(x))
    nt.swap(model, "layer", layers="layer4.0.bn1" if whole else "blocks.3.0.bn1")
    nt.fold(model, x)
    nt.save(model, "ours.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error", nt.NormToolsWarning)
        assert torch.equal(nt.load("ours.safetensors")(x), model(x))


def test_a_pruned_torchvision_network():
    net, x = network(SHUFFLENET), pictures(2, 32)
    net.conv5[0], net.conv5[1], net.fc = nn.Conv2d(192, 10, 1, bias=False), nn.BatchNorm2d(10), nn.Linear(10, 3)
    nt.save(net, "pruned.safetensors")
    assert torch.equal(nt.load("pruned.safetensors", arch=SHUFFLENET)(x), outputs(net, x))


def test_a_pruned_network_on_the_command_line(run, tmp_path):
    torch.save(pruned("test_resnet").state_dict(), "pruned.pth")
    write_images(tmp_path / "photos", 8)
    stated = "--arch test_resnet --input-size 64 --mean 0.5 --std 0.5"
    run(f"recalibrate pruned.pth {stated} --data photos --keep 0 -o tuned.safetensors")
    run("fold tuned.safetensors -o folded.safetensors")
    tuned, folded = nt.load("tuned.safetensors"), nt.load("folded.safetensors")
    x = torch.stack([image for image, *_ in nt.images("photos", tuned)])
    assert_exact(tuned, [x])
    assert not nt.inspect(folded).layers
    torch.testing.assert_close(folded(x), tuned(x), atol=1e-3, rtol=1e-3)
    with pytest.warns(nt.NormToolsWarning, match="config cannot describe"):
        nt.save(tuned, "folder/")


def with_middle(width, groups):
    """Return test_resnet with another width and groups inside its bottleneck, as wide ResNets and ResNeXts have."""
    net = tiny_timm()
    block = net.layer3[0]
    block.conv1 = nn.Conv2d(block.conv1.in_channels, width, 1, bias=False)
    block.conv2 = nn.Conv2d(width, width, 3, 2, 1, groups=groups, bias=False)
    block.conv3 = nn.Conv2d(width, block.conv3.out_channels, 1, bias=False)
    block.bn1, block.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
    return net


@pytest.mark.parametrize(
    ("width", "groups", "cause"), [(96, 1, "in the file and"), (48, 4, "does not run"), (16, 16, "does not run")]
)
def test_wider_or_grouped_layers_are_another_architecture(width, groups, cause):
    torch.save(with_middle(width, groups).state_dict(), "other.pth")
    with pytest.raises(nt.CheckpointError, match=cause):
        nt.load("other.pth", arch="test_resnet")


def test_attention_is_never_narrowed():
    net = tiny_timm("test_vit", img_size=160)
    attention = net.blocks[0].attn
    attention.qkv, attention.proj = nn.Linear(64, 96), nn.Linear(32, 64)
    torch.save(net.state_dict(), "vit.pth")
    with pytest.raises(nt.CheckpointError, match=r"qkv.weight is \(96, 64\) in the file"):
        nt.load("vit.pth", arch="test_vit")

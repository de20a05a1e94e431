import pytest
import safetensors.torch
import timm
import torch

from captioner.errors import UserError
from captioner.vision.backbones.timm_models import TimmBackbone, VGGBackbone
from captioner.vision.proposers.base import Grid
from tests.vision.sources import CPU, build_extractor


def build_backbone(name, **options):
    torch.manual_seed(0)
    backbone = TimmBackbone(name, pretrained=False)
    backbone.network, backbone.pre_logits = timm.create_model(name, **options).eval(), True
    backbone.size = options.get("img_size", backbone.network.pretrained_cfg["input_size"][1:])[::-1]
    return backbone


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pit_ti_224", {"depth": [1, 1, 1]}),
        ("pit_ti_distilled_224", {"depth": [1, 1, 1]}),
        ("crossvit_tiny_240", {"depth": [[1, 1, 0]]}),
        ("coat_tiny", {"parallel_depth": 1, "serial_depths": [1, 1, 1, 1]}),
        ("test_vit", {"img_size": (192, 96)}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1)}),
    ],
)
@torch.no_grad()
def test_a_local_change_affects_its_own_box_most(name, options):
    backbone = build_backbone(name, **options)
    width, height = backbone.size
    pixels = torch.rand(1, 3, height, width).repeat(3, 1, 1, 1)
    pixels[1, :, : height // 3, -width // 3 :] = -2
    pixels[2, :, -height // 3 :, width // 3 : 2 * width // 3] = -2
    pooled, feature_maps = backbone.encode(pixels)
    vectors = backbone.pool_boxes(feature_maps, Grid(3).propose(pixels)).unflatten(0, (3, 9))
    assert (vectors[1:] - vectors[0]).norm(dim=-1).argmax(1).tolist() == [2, 7]
    expected = backbone.network.forward_head(backbone.network.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(pooled, expected)


@pytest.mark.parametrize("name", ["efficientvim_m1", "levit_128s", "coat_tiny"])
@torch.no_grad()
def test_the_feature_map_has_the_layout_of_timms_own(name):
    backbone, pixels = build_backbone(name), torch.rand(1, 3, 224, 224)
    (expected,) = backbone.network.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)
    torch.testing.assert_close(backbone.encode(pixels)[1], expected, atol=1e-4, rtol=1e-3)


def test_unsupported_models_are_rejected():
    backbone = build_backbone("gemma4_vit_167m_enc", depth=1, img_size=(96, 96))
    with pytest.raises(UserError, match="gemma4_vit_167m_enc has no pooling head"):
        backbone.encode(torch.rand(1, 3, 96, 96))
    with pytest.raises(UserError, match="no spatial feature map"):
        backbone._convert_to_feature_map(torch.zeros(1, 1, 8))
    with pytest.raises(UserError, match="needs a VGG"):
        VGGBackbone("test_resnet", pretrained=False).load(CPU, torch.float32)


def test_only_revised_architectures_get_a_new_store():
    keys = [build_extractor("regions=whole", f"backbone.name={name}").key for name in ("pit_ti_224", "test_vit")]
    assert ["layout" in key["backbone"] for key in keys] == [True, False]


def test_every_registry_name_resolves_to_its_repository_and_architecture():
    for name in timm.list_pretrained():
        backbone = TimmBackbone(name, revision="commit")
        if expected := timm.models.get_pretrained_cfg(name).hf_hub_id:
            pinned = TimmBackbone(**backbone.pin_options())
            assert pinned.get_repository() == backbone.get_repository() == expected
            assert pinned._get_architecture() == name.partition(".")[0]
        else:
            with pytest.raises(UserError, match="lists no weights"):
                backbone.pin_options()
    assert TimmBackbone("resnet18", revision="commit").pin_options()["name"] == "timm/resnet18.a1_in1k"
    with pytest.raises(UserError, match="lists no weights"):
        TimmBackbone("resnet18.misspelt").pin_options()


def test_a_repository_with_no_timm_config_loads_by_its_registry_name(tmp_path, monkeypatch):
    name = "cspnext_tiny.rsb_a1_in1k"
    expected = timm.create_model(name).state_dict()
    safetensors.torch.save_file(expected, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(TimmBackbone, "download_files", lambda *arguments: tmp_path)
    backbone = TimmBackbone(name)
    backbone.load(CPU, torch.float32)
    torch.testing.assert_close(backbone.network.state_dict(), expected)
    with pytest.raises(UserError, match="cannot be loaded by timm"):
        TimmBackbone("owner/other").load(CPU, torch.float32)

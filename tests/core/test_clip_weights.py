import open_clip
import pytest

from domainbridge.core.clip_weights import empty_clip, find_weights
from domainbridge.core.errors import UserError


@pytest.mark.parametrize("model", ["ViT-B-16", "ViT-B-16-plus-240", "ViT-L-14-336", "ViT-bigG-14"])
def test_open_clips_own_vits_are_accepted(model):
    config = open_clip.get_model_config(model)
    assert len(empty_clip(config).visual.transformer.resblocks) == config["vision_cfg"]["layers"]


@pytest.mark.parametrize(
    "model", ["RN50", "ViT-B-16-SigLIP", "EVA02-B-16", "coca_ViT-B-32", "xlm-roberta-base-ViT-B-32"]
)
def test_other_towers_are_refused_before_any_download(model, monkeypatch):
    monkeypatch.delattr(open_clip, "download_pretrained")
    with pytest.raises(UserError, match="open_clip's own ViT"):
        find_weights(model, open_clip.list_pretrained_tags_by_model(model)[0])

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from domainbridge.core.clip import load_clip
from domainbridge.core.errors import UserError
from domainbridge.core.settings import resolve_settings

TEXTS = ["a cat", "", "a much longer caption about a dog, on a bike", "word " * 20_000, "a cow"]


@pytest.mark.parametrize("depth", [1, 2, "all"])
def test_embeddings_equal_plain_open_clip_at_every_cut(tiny, depth):
    clip = load_clip(resolve_settings(tiny, {"finetune.depth": depth, "precision": "float32"}))
    plain, _, transform = open_clip.create_model_and_transforms(tiny["clip.model"])
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype="uint8"))
    with torch.no_grad():
        texts = plain.eval().encode_text(open_clip.tokenize(TEXTS), normalize=True)
        images = plain.encode_image(transform(image)[None], normalize=True)
    torch.testing.assert_close(clip.embed_texts(TEXTS), texts, atol=1e-5, rtol=0)
    torch.testing.assert_close(clip.embed([clip.preprocess.crop(image)]), images, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"clip.model": "ViT-Z-99"}, "no model 'ViT-Z-99'"),
        ({"clip.pretrained": "nobody"}, "one of openai"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_a_wrong_name_is_a_user_error(values, message):
    with pytest.raises(UserError, match=message):
        load_clip(resolve_settings(values))

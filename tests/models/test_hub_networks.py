"""transformers folders whose config does not say what they are, or whose weights hold more than it says."""

import json
import string

import pytest

from tests.support.towers import SIZES
from tripod_backends import UnsupportedModel

pytestmark = pytest.mark.needs("torch", "transformers")
VISION = {**SIZES, "image_size": 16, "patch_size": 8}


def without_architectures(module, folder):
    module.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["architectures"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def siglip_config():
    import transformers

    text = {**SIZES, "vocab_size": 64, "max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 1}
    return transformers.SiglipConfig(text_config=text, vision_config=VISION)


@pytest.mark.parametrize(
    ("saved", "opened"),
    [
        ("SiglipModel", "ImageTower"),
        ("SiglipForImageClassification", "SiglipForImageClassification"),
        ("ViTModel", "Backbone"),
        ("ViTForImageClassification", "ViTForImageClassification"),
    ],
)
def test_without_architectures_the_weights_say_what_it_is(tmp_path, saved, opened):
    import transformers

    from tripod_backends.engines.hub_modules import open_transformers

    config = siglip_config() if saved.startswith("Siglip") else transformers.ViTConfig(**VISION)
    module = open_transformers(without_architectures(getattr(transformers, saved)(config), tmp_path), notes := [])
    assert (type(module).__name__, notes) == (opened, [])


def test_named_classes_without_their_head_are_refused(tmp_path):
    import transformers

    from tripod_backends.engines.hub_modules import open_transformers

    module = transformers.ViTModel(transformers.ViTConfig(**VISION, id2label={0: "cat", 1: "dog"}))
    with pytest.raises(UnsupportedModel, match="no weights for classifier"):
        open_transformers(without_architectures(module, tmp_path), [])


def test_tensors_that_the_network_has_no_place_for_are_noted(tmp_path):
    import torch
    import transformers

    from tripod.models.importers.resnet import import_resnet
    from tripod_backends.engines.hub_modules import open_transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    module = transformers.ResNetForImageClassification(config)
    module.second_head = torch.nn.Linear(2, 2)
    module.save_pretrained(tmp_path)
    open_transformers(tmp_path, notes := [])
    import_resnet(tmp_path, config.to_dict(), notes)
    assert ["(second_head.bias, second_head.weight)" in note for note in notes] == [True, True]


def test_siglip_reads_phrases_in_lower_case_whatever_its_tokenizer_does(tmp_path):
    import transformers

    from tripod.models.text_tower import TextTower

    without_architectures(transformers.SiglipModel(siglip_config()), tmp_path)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    tokenizer = transformers.GemmaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    assert tokenizer("Cat") != tokenizer("cat")
    tokenizer.save_pretrained(tmp_path)
    tower = TextTower()
    lower, title, capitals, other = (tower.encode(tmp_path, "a", [each]) for each in ("cat", "Cat", "CAT", "dog"))
    assert lower == title == capitals != other

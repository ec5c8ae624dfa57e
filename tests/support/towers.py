"""A small CLIP and DINOv2 with random weights, and what transformers itself makes of such models."""

import json
import string

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIDE = 32


def clip(folder):
    import torch
    import transformers

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    last = len(vocabulary) - 1
    text = {**SIZES, "vocab_size": last + 1, "bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    vision = {**SIZES, "image_size": SIDE, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=24)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    processor = {"image_processor_type": "CLIPImageProcessor", "size": SIDE, "crop_size": SIDE}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def dino(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, image_size=2 * SIDE, patch_size=8)).save_pretrained(
        folder
    )
    processor = {"image_processor_type": "BitImageProcessor", "size": SIDE, "crop_size": SIDE}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def own_logits(folder, picture, classes):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(folder).eval()
    text = transformers.AutoTokenizer.from_pretrained(folder)(
        [f"a photo of a {each}" for each in classes],
        padding="max_length" if model.config.model_type == "siglip" else True,
        return_tensors="pt",
    )
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")
    with torch.no_grad():
        return model(**text, **pixels).logits_per_image.numpy()

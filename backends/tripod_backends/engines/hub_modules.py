"""Opens a transformers checkpoint: a classifier, a backbone, or the image side of CLIP or SigLIP."""

import re
from pathlib import Path
from typing import Any

import torch

from tripod_backends.errors import UnsupportedModel

_TWO_TOWERS = ("clip", "siglip")
_NEVER_IN_AN_ANSWER = re.compile(r"pooler\.|mask_token|position_ids|num_batches_tracked|relative_position_index")
_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class Backbone(torch.nn.Module):
    """A network with no head. It gives its pooled output, or its class token if it has no trained pooler."""

    def __init__(self, inner: torch.nn.Module, *, pools: bool) -> None:
        super().__init__()
        self.inner, self._pools = inner, pools

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.inner(images)
        vectors: torch.Tensor | None = output.get("image_embeds", output.get("pooler_output") if self._pools else None)
        if vectors is None and not any("cls_token" in name for name, _ in self.inner.named_parameters()):
            raise UnsupportedModel("it has neither a pooled output nor a class token; export it with a pooling layer")
        return output["last_hidden_state"][:, 0] if vectors is None else vectors.flatten(1)


class ImageTower(torch.nn.Module):
    """The image side of CLIP or SigLIP.

    A class's logit is `scale` times the cosine between the class's words and the image, plus `bias`.
    """

    def __init__(self, both: Any) -> None:
        super().__init__()
        self.vision = both.vision_model
        self.projection = getattr(both, "visual_projection", torch.nn.Identity())
        self.scale, self.bias = both.logit_scale.exp().item(), getattr(both, "logit_bias", torch.zeros(())).item()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        vectors: torch.Tensor = self.projection(self.vision(images).pooler_output)
        return vectors


def open_transformers(folder: Path, notes: list[str]) -> torch.nn.Module:
    """Opens a model's folder, and adds to `notes` the tensors that its network has no place for."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    names = config.architectures or []
    is_classifier = any("Classification" in name for name in names) if names else _has_head(folder, config)
    kind = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    if names[:1] == ["CLIPVisionModelWithProjection"]:
        kind = transformers.CLIPVisionModelWithProjection
    module: torch.nn.Module
    module, report = kind.from_pretrained(folder, output_loading_info=True, **_LOCAL)
    has_towers = not is_classifier and config.model_type in _TWO_TOWERS
    unused = () if is_classifier else ("pooler.", "mask_token")
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unused)):
        raise UnsupportedModel(
            f"the checkpoint has no weights for {', '.join(missing[:4])}, so its answers would be random; "
            "use a whole checkpoint of a classifier or a backbone"
        )
    if spare := sorted(key for key in report["unexpected_keys"] if not _NEVER_IN_AN_ANSWER.search(key)):
        notes.append(
            f"{type(module).__name__} has no place for {len(spare)} of the checkpoint's tensors "
            f"({', '.join(spare[:4])}), so they were not used. If the answers depend on them, correct "
            "`architectures` in config.json, or export the model to ONNX where its code is"
        )
    if is_classifier:
        return module
    pools = not any("pooler." in key for key in report["missing_keys"])
    return ImageTower(module) if has_towers else Backbone(module, pools=pools)


def _has_head(folder: Path, config: Any) -> bool:
    """Returns whether a checkpoint is a classifier, when its config names no `architectures`, as in SigLIP 2.

    It is a classifier if its config names classes, or if it has a classifier's tensors that the bare network does not
    take.
    """
    import transformers

    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return False
    if config.id2label != {0: "LABEL_0", 1: "LABEL_1"} or config.model_type == "timm_wrapper":
        return True
    _, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **_LOCAL)
    return any("classifier" in key or key.startswith("head.") for key in report["unexpected_keys"])

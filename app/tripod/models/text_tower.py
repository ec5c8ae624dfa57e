"""The text side of CLIP and SigLIP. Runs in a process of its own, on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tripod.errors import RequestError
from tripod.processes.garbage import rare_collections
from tripod_backends.toolkit import brief, host

_LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class TextTower:
    """Encodes phrases. It keeps only the text model that was asked for last in memory."""

    def __init__(self) -> None:
        self._identity: str | None = None

    @rare_collections()
    def _open(self, folder: Path) -> None:
        import torch
        import transformers

        torch.set_num_threads(host.compute_threads())
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise FileNotFoundError("it has no tokenizer files")
        self._model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, **_LOCAL).eval()
        del self._model.vision_model

    def encode(self, folder: Path, identity: str, phrases: Sequence[str]) -> list[bytes]:
        """Returns a unit vector for each phrase, as float32 bytes."""
        try:
            if identity != self._identity:
                self._identity = None
                self._open(folder)
                self._identity = identity
        except Exception as error:
            remedy = "run: pip install 'tripod-server[torch]'" if isinstance(error, ImportError) else "fetch it again"
            detail = f"the text side of {folder} cannot be opened ({brief(error, 200)}); {remedy}"
            raise RequestError("model_unavailable", detail) from error
        import torch

        config = self._model.config
        most, is_siglip = config.text_config.max_position_embeddings, config.model_type == "siglip"
        if is_siglip:  # It was trained on lower case, which the tokenizer that comes with SigLIP 2 does not apply.
            phrases = [phrase.lower() for phrase in phrases]
        for phrase, tokens in zip(phrases, self._tokenizer(list(phrases))["input_ids"], strict=True):
            if len(tokens) > most:
                raise RequestError(
                    "bad_request", f"{phrase[:60]!r}... is {len(tokens)} tokens and the model reads {most}; shorten it"
                )
        # SigLIP reads its last position, and was trained on padded text with no mask.
        padding = {"padding": "max_length", "max_length": most} if is_siglip else {"padding": True}
        batch = self._tokenizer(list(phrases), return_tensors="pt", return_attention_mask=not is_siglip, **padding)
        with torch.inference_mode():
            vectors = self._model.get_text_features(batch["input_ids"], batch.get("attention_mask")).pooler_output
        return [row.numpy().tobytes() for row in torch.nn.functional.normalize(vectors, dim=1)]

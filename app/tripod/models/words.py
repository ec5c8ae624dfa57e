"""Classes from words: what CLIP and SigLIP need to compare an image with a phrase."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_PROMPT = "a photo of a {}"
MOST_CLASSES = 1000
MOST_CHARACTERS = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class Words:
    """How a CLIP or SigLIP model compares an image with a phrase.

    A logit is `scale` times their cosine, plus `bias`. `identity` changes whenever the files in `folder` do.
    """

    folder: Path
    identity: str
    prompt: str
    scale: float
    bias: float

    def phrases(self, classes: Sequence[str]) -> list[str]:
        return [self.prompt.replace("{}", each) for each in classes]

"""JPEGs to post, and what the CPU answers for each."""

import io
import json
from dataclasses import dataclass

import numpy as np
from PIL import Image

from kit import networks
from tripod import Classifier
from tripod_backends import ImageInput
from tripod_backends.tolerance import tolerance

_IMAGES = 16


@dataclass(frozen=True)
class Case:
    jpeg: bytes
    scores: list[float]
    largest: float

    def fits(self, predictions, allowed):
        """Whether these are the best few scores of this image."""
        gaps = [abs(each["score"] - self.scores[each["index"]]) for each in predictions]
        return bool(gaps) and all(gap <= allowed * self.largest for gap in gaps)


def jpegs():
    """Of an ImageNet photo's usual size, 500 x 375 and about 110 kB."""
    found = []
    for pixels in ImageInput(name="x", height=375, width=500).sample(_IMAGES, seed=4):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
        found.append(file.getvalue())
    return found


def cases_for(name, run):
    """The images that no other's answer would fit, since an answer must show whose it is."""
    path, images = networks.file(name, run.work, run.quick), jpegs()
    kept = run.work / f"{name}.answers.json"
    if not kept.exists():
        with Classifier(path, device="cpu", engine="onnxruntime") as classifier:
            kept.write_text(json.dumps([each["scores"] for each in classifier.classify(images, top_k=0)]))
    distinct = []
    for jpeg, scores in zip(images, json.loads(kept.read_text()), strict=True):
        case = Case(jpeg, scores, max(map(abs, scores)))
        if not any(_confusable(case, other) or _confusable(other, case) for other in distinct):
            distinct.append(case)
    assert len(distinct) >= 4, f"{name} answers nearly alike for all but {len(distinct)} images"
    return distinct


def _confusable(case, other):
    best = [{"index": index, "score": other.scores[index]} for index in np.argsort(other.scores)[-5:]]
    return case.fits(best, tolerance("fp16"))

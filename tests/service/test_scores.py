import numpy as np
import pytest

from tripod.worker.messages import LoadRequest
from tripod.worker.scores import outcomes
from tripod_backends import ImageInput, Model


@pytest.mark.parametrize("seed", range(20))
def test_each_image_gets_its_own_top_k_whatever_its_neighbours_ask(seed):
    rng = np.random.default_rng(seed)
    output = rng.integers(-40, 40, (5, rng.choice([2, 7, 300]))).astype(np.float32)  # Whole numbers, for ties.
    output[0, 1] = rng.choice([np.nan, np.inf, -np.inf])
    top_ks = [5, "raw", "scores", *rng.choice([1, 5, 100, 101, 1000], 2).tolist()]
    model = Model(name="m", input=ImageInput(name="x", height=1, width=1), outputs=output.shape[1])
    load_request = LoadRequest(model=model, activation="none", label_offset=1, longest_seconds=1, fp32_if_lacking=False)
    broken, raw, every, *ranked = outcomes(output.copy(), load_request, top_ks)
    assert (broken, raw, every) == (None, output[1, 1:].tobytes(), output[2, 1:].tolist())
    for found, row, top_k in zip(ranked, output[3:, 1:].tolist(), top_ks[3:], strict=True):
        indices = sorted(range(len(row)), key=lambda index: (-row[index], index))[:top_k]
        assert found == (indices, [row[index] for index in indices])

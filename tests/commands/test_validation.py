"""The figures that `tripod teach` reports, and the thresholds that `tripod eval` suggests, from made-up vectors."""

import numpy as np
import pytest

from tripod.evaluation.confusion import Judged, by_class, confusion
from tripod.evaluation.min_score import threshold, thresholds_by_label
from tripod.teaching import nearness, validation
from tripod.teaching.scenes import scenes_of

WIDTH = 64


def bursts(centres, shots, rng, blur=0.15):
    vectors = np.repeat(centres, shots, axis=0)
    return nearness.balanced(vectors + blur * rng.standard_normal(vectors.shape), [WIDTH])


def taught(vectors, classes, labels):
    folds = validation.Folds.of(scenes_of(vectors), classes, none=len(labels))
    head = nearness.fit(vectors, classes[:, None] == np.arange(len(labels)), folds.numbers)
    return head, validation.findings(head, [*map(str, range(len(classes)))], classes, labels, folds)


def evidence(head, vectors):
    return np.exp(head.gamma * (vectors @ head.examples.T - 1)) @ head.weights + head.bias


def test_held_out_evidence_is_that_of_a_head_without_the_scene():
    rng = np.random.default_rng(0)
    vectors, targets = bursts(rng.standard_normal((900, WIDTH)), 1, rng), np.eye(3, dtype=bool)[np.arange(900) % 3]
    scenes = rng.permutation([*[0] * 400, *[1] * 7, *range(2, 495)])  # The matrix, and scene 0, span several blocks.
    head = nearness.fit(vectors, targets, scenes)
    kernel = np.exp(head.gamma * (vectors.astype(float) @ vectors.T - 1))
    cases = [(head.held_out, scenes == number) for number in (0, 1, 2)] + [(head.held_out_alone, scenes == 3)]
    for found, out in cases:
        weights = np.linalg.solve(kernel[~out][:, ~out] + 0.1 * np.eye((~out).sum()), targets[~out])
        fewest = min(len({*scenes[each]}) for each in targets.T)
        left = np.array([len({*scenes[each & ~out]}) for each in targets.T])
        excess = np.exp(-2.25) * weights.sum(axis=0) * (1 - fewest / left)
        expected = (kernel[out][:, ~out] @ weights - excess) / (1 - excess)
        np.testing.assert_allclose(found[out], expected, atol=1e-4)
    out = np.arange(900) == np.flatnonzero(scenes == 1)[0]  # The rest of its scene stays in.
    weights = np.linalg.solve(kernel[~out][:, ~out] + 0.1 * np.eye(899), targets[~out])
    expected = kernel[out][:, ~out] @ weights * (1 - head.bias) + head.bias
    np.testing.assert_allclose(head.held_out_alone[out], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_class_takes_neither_the_small_ones_images_nor_foreign_ones(seed):
    rng = np.random.default_rng(seed)
    means, classes = 0.6 * rng.standard_normal((3, 400)), np.repeat([0, 1, 2], [30, 4, 4])

    def images(centres):
        return nearness.balanced(centres + rng.standard_normal(centres.shape), [400])

    head, found = taught(images(means[classes]), classes, "abc")
    new, foreign = (evidence(head, images(each)) for each in (means[[1, 2] * 50], np.zeros((100, 400))))
    assert np.mean((new.argmax(axis=1) == [1, 2] * 50) & (new.max(axis=1) >= head.cut)) > 0.85
    assert (foreign[:, 0] < head.cut).all()
    assert found["accuracy"] > 0.95


def test_classes_with_as_many_scenes_are_left_as_the_regression_fits_them():
    rng = np.random.default_rng(0)
    vectors = bursts(rng.standard_normal((10, WIDTH)), [9] * 5 + [1] * 5, rng)
    head, _ = taught(vectors, np.repeat([0, 1], [45, 5]), "ab")
    assert not head.bias.any()


@pytest.mark.parametrize("seed", range(3))
def test_bursts_in_arbitrary_classes_give_about_chance(seed):
    rng = np.random.default_rng(seed)
    classes = np.repeat(np.arange(120) % 3, 5)
    head, found = taught(bursts(rng.standard_normal((120, WIDTH)), 5, rng), classes, "abc")
    assert (head.held_out_alone.argmax(axis=1) == classes).all()  # Leaving out one example at a time is fooled.
    assert found["scenes"] == {"a": 40, "b": 40, "c": 40}
    low, high = found["accuracy_interval"]
    assert low < 1 / 3 < high < 0.55


@pytest.mark.parametrize("seed", range(3))
def test_the_figure_for_bursts_is_what_new_scenes_give(seed):
    rng = np.random.default_rng(seed)
    means, classes = 0.4 * rng.standard_normal((3, WIDTH)), np.arange(900) % 3
    centres = means[classes] + rng.standard_normal((900, WIDTH))
    head, found = taught(bursts(centres[:150], 4, rng), np.repeat(classes[:150], 4), "abc")
    new = evidence(head, bursts(centres[150:], 1, rng))
    served = np.mean((new.argmax(axis=1) == classes[150:]) & (new.max(axis=1) >= head.cut))
    assert served < 0.97 and found["accuracy_with_min_score"] == pytest.approx(served, abs=0.1)


def test_a_class_of_one_scene_is_unproven():
    rng = np.random.default_rng(0)
    _, found = taught(bursts(rng.standard_normal((2, WIDTH)), 6, rng), np.repeat([0, 1], 6), "ab")
    assert (found["unproven"], found["accuracy_interval"]) == (["a", "b"], [0, 1])


def test_copies_of_one_image_can_be_fitted():
    head, found = taught(nearness.balanced(np.ones((6, WIDTH)), [WIDTH]), np.arange(6) % 2, "ab")
    assert np.isfinite(head.weights).all() and found["accuracy"] <= 0.5


def test_examples_of_none_of_these_teach_the_head_to_refuse_their_like():
    rng = np.random.default_rng(0)
    fox, owl, difference = rng.standard_normal((3, WIDTH))
    dog = fox + 0.6 * difference
    vectors, classes = bursts([fox, owl, dog], 15, rng, blur=0.8), np.repeat([0, 1, 2], 15)
    dogs, foxes = (bursts([each], 200, rng, blur=0.8) for each in (dog, fox))
    (before, _), (after, found) = taught(vectors[:30], classes[:30], "ab"), taught(vectors, classes, "ab")

    def answered(head, images):
        return np.mean(evidence(head, images).max(axis=1) >= head.cut)

    assert answered(before, dogs) > 0.6 and answered(after, dogs) < 0.1 and answered(after, foxes) > 0.9
    assert after.classes == 2 and found["by_class"][-1]["label"] == "none of these"


def test_precision_and_recall_count_none_of_these_as_a_class():
    judged = [Judged(*pair, 0) for pair in [(0, 0), (0, 0), (0, 2), (1, 0), (2, 0), (2, 2)]]
    found = [[*row.values()] for row in by_class(confusion(judged, "ab"))]
    assert found == [["a", 3, 2 / 4, 2 / 3], ["b", 1, None, 0], ["none of these", 2, 1 / 2, 1 / 2]]


def test_no_min_score_is_suggested_where_none_helps():
    assert threshold([Judged(0, 0, 0.6), Judged(0, 1, 0.9)]) is None
    assert threshold([Judged(0, 0, 0.8), Judged(0, 0, 0.95), Judged(0, 1, 0.4)]).min_score == 0.8


def test_only_a_label_that_gains_gets_a_threshold_of_its_own():
    fox = [*[Judged(0, 0, 0.875)] * 4, *[Judged(1, 0, 0.75)] * 2]
    owl = [*[Judged(1, 1, 0.5)] * 9, *[Judged(0, 1, 0.25)] * 9]
    rare = [Judged(2, 2, 0.95), Judged(0, 2, 0.9)]
    assert thresholds_by_label(fox + owl + rare, ["fox", "owl", "rare"], 0.5) == {"fox": 0.87}

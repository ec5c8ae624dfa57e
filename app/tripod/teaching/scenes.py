"""Groups near-identical examples, such as a camera's burst, into scenes.

An example that is judged by a head which has seen its twin says nothing about new photos, so a scene is left out whole.
"""

import numpy as np

# Two images show one scene if their distance is under this share of the mean distance between examples.
_NEAR = 0.2
# Two groups are joined only if their mean distance is under this share. Without it, a large class would become one
# scene through a chain of neighbours.
_WIDEST = 0.3
_ROUNDING = 1e-5


def mean_distance(vectors: np.ndarray) -> float:
    """Return the mean of 1 - cosine over all pairs of these unit vectors."""
    count, total = len(vectors), vectors.sum(axis=0, dtype=np.float64)
    return 1 - (float(total @ total) - count) / (count * (count - 1))


def scenes_of(vectors: np.ndarray) -> np.ndarray:
    """Return the number of each unit vector's scene. Labels play no part, so one scene may span classes."""
    usual = mean_distance(vectors)
    scenes, sums, sizes = np.arange(len(vectors)), vectors.copy(), np.ones(len(vectors))
    for distance, one, other in sorted(_spanning_tree(vectors)):
        if distance > max(_NEAR * usual, _ROUNDING):
            break
        kept, gone = scenes[one], scenes[other]
        if 1 - sums[kept] @ sums[gone] / (sizes[kept] * sizes[gone]) <= max(_WIDEST * usual, _ROUNDING):
            scenes[scenes == gone] = kept
            sums[kept] += sums[gone]
            sizes[kept] += sizes[gone]
    return np.unique(scenes, return_inverse=True)[1]


def _spanning_tree(vectors: np.ndarray) -> list[tuple[float, int, int]]:
    """Return the shortest links that join all the vectors, each as a distance and two indices (Prim's algorithm)."""
    cosines, count = vectors @ vectors.T, len(vectors)
    is_outside, closest, partners = np.ones(count, bool), np.full(count, -np.inf, np.float32), np.zeros(count, int)
    links, newest = [], 0
    for _ in range(count - 1):
        is_outside[newest], closest[newest] = False, -np.inf
        is_closer = is_outside & (cosines[newest] > closest)
        closest[is_closer], partners[is_closer] = cosines[newest, is_closer], newest
        newest = int(closest.argmax())
        links.append((1 - float(closest[newest]), int(partners[newest]), newest))
    return links


def effective_count(scenes: np.ndarray) -> float:
    """Return how many independent images these are worth (Kish's formula). Scenes of one size count as one each."""
    sizes = np.bincount(scenes)
    return float(sizes.sum() ** 2 / (sizes**2).sum())

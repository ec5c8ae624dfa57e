"""Products that multiply their channels in pairs give the plain product's results, however unlike the values are."""

import numpy as np
import pytest

from tests.support.graphs import graph, node

pytestmark = pytest.mark.needs("opencl")


def paired(runtime, items, weights, bias, width, residual=False):
    """`items` are [items, pixels, channels]."""
    from tests.support.opencl import kernels, run

    nodes = [node("MatMul", "x w", "a"), node("Add", "a b", "c" if residual else "y")]
    nodes += [node("Add", "c x", "d"), node("Relu", "d", "y")] * residual
    proto = graph(nodes, {"x": [1, *items.shape[1:]]}, {"y": None}, {"w": weights, "b": bias})
    found, launches = run(
        runtime, proto, items[:, None], traits={"spare_adders": True, "vector_width": width}, pairs=True
    )
    assert "balance" in kernels(launches)
    return found.reshape(*items.shape[:2], -1)


@pytest.mark.parametrize(
    ("pixels", "depth", "columns", "width"), [(17, 48, 48, 16), (23, 112, 53, 16), (19, 40, 40, 8)]
)
def test_any_shape(runtime, pixels, depth, columns, width):
    rng = np.random.default_rng(depth)
    items, weights, bias = (rng.standard_normal(s, np.float32) for s in [(2, pixels, depth), (depth, columns), columns])
    expected = items.astype(np.float64) @ weights + bias
    expected = np.maximum(expected + items, 0) if depth == columns else expected
    found = paired(runtime, items, weights, bias, width, residual=depth == columns)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["rows", "columns", "channels", "positive", "outliers", "dead"])
def test_each_result_is_as_exact_as_its_own_terms_allow(runtime, kind):
    rng = np.random.default_rng(0)
    items, weights = rng.standard_normal((1, 20, 1536)), rng.standard_normal((1536, 48))
    if kind == "rows":
        items *= np.logspace(-8, 8, 20)[:, None]
    elif kind == "columns":
        weights *= np.logspace(-8, 8, 48)
    elif kind == "channels":
        items, weights = items * np.logspace(-6, 6, 1536), weights / np.logspace(-6, 6, 1536)[:, None]
    elif kind == "positive":
        items = np.abs(items) + 10
    elif kind == "outliers":
        items[..., ::500] *= 3000
    else:
        items[:, 3], weights[5], weights[:, 7] = 0, 0, 0
    items, weights = items.astype(np.float32), weights.astype(np.float32)
    found, expected = paired(runtime, items, weights, np.zeros(48, np.float32), 16), items.astype(np.float64) @ weights
    assert (
        np.abs(found - expected) <= 2e-5 * np.sqrt(items.astype(np.float64) ** 2 @ weights.astype(np.float64) ** 2)
    ).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_row_only(runtime, value):
    items = np.ones((1, 20, 1536), np.float32)
    items[0, 4, 9] = value
    found = paired(runtime, items, np.ones((1536, 48), np.float32), np.zeros(48, np.float32), 16)
    assert np.isfinite(found[0]).any(axis=1).tolist() == [row != 4 for row in range(20)]

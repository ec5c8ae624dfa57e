"""One check over many values, of which every run takes a few and `make test-slow` takes the rest."""

import pytest


def sweep(values, *, quick):
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.slow) for each in values]

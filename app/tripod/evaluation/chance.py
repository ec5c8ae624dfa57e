"""Says how far a figure that was measured on a sample of images can be trusted."""

import math

_Z = 1.959964  # For 95%.


def interval(share: float, samples: float) -> list[float]:
    """Return Wilson's 95% confidence interval for a share that was measured on so many independent samples."""
    middle = share * samples + _Z**2 / 2
    half = _Z * math.sqrt(share * (1 - share) * samples + _Z**2 / 4)
    low, high = ((middle + each) / (samples + _Z**2) for each in (-half, half))
    return [min(max(low, 0.0), share), max(min(high, 1.0), share)]


def p_value(better: int, worse: int) -> float:
    """Return the probability that two equally good models would differ this much, by McNemar's exact two-sided test."""
    total = better + worse
    scale = math.lgamma(total + 1) - total * math.log(2)
    tail = sum(math.exp(scale - math.lgamma(k + 1) - math.lgamma(total - k + 1)) for k in range(min(better, worse) + 1))
    return min(2 * tail, 1.0)

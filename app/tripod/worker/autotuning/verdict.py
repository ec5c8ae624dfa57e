"""Decides from timed rounds whether a challenger is faster than the incumbent. Pure functions."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# A move costs a slower start, so the challenger has to be this many times as fast.
_MARGIN = 1.03
_ROUNDS = 7
_MOST_ROUNDS = 15
# This many rounds are enough when each of them shows a gap this wide.
_FEW_ROUNDS, _WIDE_GAP = 4, 1.15
_LEAST_SHARE_WON = 0.7
# The share of a session's threads that may have to share their processor before a round counts as disturbed.
_MOST_SHARE_TAKEN = 0.2


@dataclass(frozen=True, slots=True)
class Round:
    """The seconds for each image that the incumbent and the challenger took, timed one right after the other."""

    incumbent: float
    challenger: float
    disturbed: bool = False


@dataclass(frozen=True, slots=True)
class Verdict:
    """The outcome of a comparison.

    `speed` is the challenger's speed divided by the incumbent's. A verdict that is not `final` came from a busy host.
    """

    challenger_wins: bool
    speed: float
    final: bool


def judge(rounds: Sequence[Round]) -> Verdict | None:
    """Returns the verdict, or None while more rounds are needed.

    Disturbed rounds count only if the host is never quiet.
    """
    quiet = [each.incumbent / each.challenger for each in rounds if not each.disturbed]
    is_clear = len(quiet) >= _FEW_ROUNDS and (min(quiet) > _WIDE_GAP or max(quiet) < 1 / _WIDE_GAP)
    if is_clear or len(quiet) >= _ROUNDS:
        return _verdict(quiet, final=True)
    if len(rounds) >= _MOST_ROUNDS:
        return _verdict([each.incumbent / each.challenger for each in rounds], final=False)
    return None


def _verdict(speeds: Sequence[float], *, final: bool) -> Verdict:
    speed, share_won = statistics.median(speeds), statistics.mean(each > 1 for each in speeds)
    return Verdict(challenger_wins=speed > _MARGIN and share_won >= _LEAST_SHARE_WON, speed=speed, final=final)


def is_disturbed(*, taken_processors: float, processors: int, threads: int) -> bool:
    """Returns whether other programs, which kept `taken_processors` busy, left too few for a session's threads."""
    return taken_processors > processors - threads + _MOST_SHARE_TAKEN * threads


def batch_plan(seconds_per_image: float, max_batch: int, seconds: float) -> tuple[int, int]:
    """Returns the size and the number of batches for a turn of about `seconds`. A slow model still gets two images."""
    size = max_batch
    while size > 2 and size * seconds_per_image > seconds:
        size = max(2, size // 2)
    return size, max(1, min(16, int(seconds / 2 / max(size * seconds_per_image, 1e-9))))

"""Which variant a model starts on, which is tried next, and what each trial adds to what is known. Pure functions."""

from collections.abc import Sequence
from dataclasses import replace

from tripod.worker.autotuning.verdict import Verdict
from tripod.worker.messages import LoadRequest, Results, Tuning
from tripod_backends import Candidate, Variant

# A worker can be lost for many reasons, so the engine that it was running is not blamed at once.
_MOST_LOSSES = 3


def resumed(load_request: LoadRequest, stored: Results) -> Tuning:
    """Returns the state of autotuning as a load begins: the cached results, and what the last worker's loss adds."""
    earlier = load_request.tuning
    if earlier is None or not load_request.after_loss:
        return Tuning(results=stored)
    # If the cache cannot be written, the last worker's word is all there is.
    tuning = replace(earlier, results=earlier.results if stored == Results() else stored, trying=None)
    if earlier.trying:
        return bar(tuning, earlier.trying, "the worker crashed or hung while it was being tried")
    if earlier.moved_to:
        tuning = replace(tuning, losses=tuning.losses + 1)
        if tuning.losses >= _MOST_LOSSES:
            tuning = leave_out(tuning, earlier.moved_to, f"{_MOST_LOSSES} workers were lost while they ran it")
    return replace(tuning, moved_to=None)


def starting_variant(load_request: LoadRequest, tuning: Tuning) -> str | None:
    """Returns the name of the variant to load first, or None for the variant that starts quickest.

    The known winner is loaded first, unless somebody is waiting for the load and the winner is slow to build.
    """
    results = tuning.results
    is_awaited = load_request.after_loss or load_request.autotune != "at_once"
    if not results.winner or results.winner in tuning.left_out or (is_awaited and results.winner_builds_slowly):
        return None
    return None if load_request.after_loss and load_request.tuning is None else results.winner


def next_candidate(tuning: Tuning, candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the variant to try next: the known winner if it is not in use yet, or else one with no result."""
    results = tuning.results
    done = {*results.losers, *results.barred, *tuning.left_out, *tuning.postponed}
    waiting = [each for each in candidates if each.variant.name not in done]
    return min(waiting, key=lambda each: each.variant.name != results.winner, default=None)


def judged(tuning: Tuning, incumbent: Variant, challenger: Variant, verdict: Verdict) -> Tuning:
    winner, loser = (challenger, incumbent) if verdict.challenger_wins else (incumbent, challenger)
    note = f"{challenger.name} ran {verdict.speed:.2f} times as fast as {incumbent.name}"
    if not verdict.final:
        note += ", but the host was busy, so they will be timed again"
        results = replace(tuning.results, winner=None) if verdict.challenger_wins else tuning.results
        return replace(tuning, results=results, postponed={**tuning.postponed, loser.name: note})
    losers = {**tuning.results.losers, loser.name: note}
    results = replace(tuning.results, winner=winner.name, winner_builds_slowly=winner.slow_build, losers=losers)
    return replace(tuning, results=results)


def leave_out(tuning: Tuning, name: str, reason: str) -> Tuning:
    """Skips a variant until the next start, since a package may be installed or a limit raised by then."""
    return replace(tuning, left_out={**tuning.left_out, name: f"not on {name}, because {reason}"})


def refuse(tuning: Tuning, name: str, reason: str) -> Tuning:
    """Records in the cached results that a variant cannot run this model, or runs it wrongly."""
    results = _without_winner(tuning.results, name)
    return replace(
        tuning, results=replace(results, losers={**results.losers, name: f"not on {name}, because {reason}"})
    )


def bar(tuning: Tuning, name: str, reason: str) -> Tuning:
    results, note = _without_winner(tuning.results, name), f"{name} will not be tried again, because {reason}"
    return replace(tuning, results=replace(results, barred={**results.barred, name: note}), moved_to=None)


def _without_winner(results: Results, name: str) -> Results:
    """Forgets the results if `name` was the winner, so that the variants that lost to it are tried again."""
    return Results(barred=results.barred) if results.winner == name else results

"""Times several things in turns, so that a machine whose speed drifts treats them alike."""

import statistics
import time


def in_turns(runs, rounds=15, seconds=0.3):
    """For each name, the median seconds of a call in each round."""
    found = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.1)  # The last engine's threads stop spinning.
            run()
            times = []
            while sum(times) < seconds:
                started = time.perf_counter()
                run()
                times.append(time.perf_counter() - started)
            found[name].append(statistics.median(times))
    return found


def ratio(first, second):
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def milliseconds(seconds):
    return f"{1000 * statistics.median(seconds):.1f} ms"

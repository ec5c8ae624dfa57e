"""The load generator: clients on loopback that each post one JPEG after another, and check every answer."""

import http.client
import itertools
import json
import multiprocessing
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from tripod_backends import host

_LONGEST_SECONDS = 400
_ANSWER_SECONDS = 90


@dataclass
class Tally:
    """`answers` holds, for each right one, its device, when it was asked for and when it came."""

    answers: list[tuple[str, float, float]] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    def summary(self):
        causes = "".join(f". {count} times: {text}" for text, count in Counter(self.lost + self.wrong).most_common(3))
        return f"{len(self.answers)} answered, {len(self.lost)} lost, {len(self.wrong)} wrong{causes}"


@contextmanager
def posting(port, cases, allowed, clients):
    """Gives a tally that grows until the block ends. Requests that are open then are still awaited."""
    tally, stop, deadline = Tally(), threading.Event(), time.monotonic() + _LONGEST_SECONDS

    def client(number):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_ANSWER_SECONDS)) as connection:
            for case in itertools.islice(itertools.cycle(cases), number, None):
                if stop.is_set() or time.monotonic() > deadline:
                    return
                _post(connection, case, allowed, tally)

    threads = [threading.Thread(target=client, args=(number,)) for number in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield tally
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _post(connection, case, allowed, tally):
    asked, body = time.monotonic(), b""
    try:
        connection.request("POST", "/v1/classify", case.jpeg, {"Content-Type": "image/jpeg"})
        body = connection.getresponse().read()
        (result,) = json.loads(body)["results"]
        device, is_right = result["device"], case.fits(result["predictions"], allowed)
    except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
        tally.lost.append(body[:200].decode(errors="replace") or repr(error))
        connection.close()
        time.sleep(0.05)
        return
    if is_right:
        tally.answers.append((device, asked, time.monotonic()))
    else:
        tally.wrong.append(f"{device} gave scores that are not this image's")


def post_for(port, cases, allowed, clients, seconds):
    """For a process of its own. Also gives when the clients began, by the clock that all processes share."""
    started = time.monotonic()
    with posting(port, cases, allowed, clients) as tally:
        time.sleep(seconds)
    return started, tally


def _load(pool, processes, target, cases, clients, seconds):
    """Requests a second, and the median milliseconds for one."""
    port, allowed = target
    futures = [pool.submit(post_for, port, cases, allowed, clients // processes, seconds) for _ in range(processes)]
    starts, tallies = zip(*(future.result() for future in futures), strict=True)
    for tally in tallies:
        assert not tally.lost and not tally.wrong, tally.summary()
    answers = [each for tally in tallies for each in tally.answers]
    rate = len(answers) / (max(came for *_, came in answers) - min(starts))
    return rate, 1000 * statistics.median(came - asked for _, asked, came in answers)


def in_turns(run, targets, cases):
    """`targets` are ports with their tolerances. Gives the clients, and each target's rates and latencies by round."""
    processes = max(1, min(4, host.cpu_count() // 4))
    clients = 192 if run.backend == "cuda" and not run.quick else 16
    rounds, seconds = (1, 0.5) if run.quick else (5, 4)
    rates, latencies = {label: [] for label in targets}, {label: [] for label in targets}
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for _ in range(1 + rounds):  # The first warms the servers.
            for label, target in targets.items():
                rates[label].append(_load(pool, processes, target, cases, clients, seconds)[0])
                latencies[label].append(_load(pool, 1, target, cases, 1, seconds / 4)[1])
    return clients, *({label: values[1:] for label, values in each.items()} for each in (rates, latencies))

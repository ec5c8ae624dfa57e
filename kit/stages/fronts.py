"""What a GPU host adds to the server: several fronts, and JPEGs decoded on the card."""

import statistics
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.timing import ratio
from kit import servers
from kit.cases import cases_for
from kit.checks import RECORDED, Check, Finding, NotRun
from kit.load import in_turns, posting
from tests.support.processes import until
from tripod.server.fronts import usual_fronts
from tripod_backends import host
from tripod_backends.tolerance import relative_difference, tolerance

# A device's pixels are not quite the CPU's.
_DECODED_TOLERANCE = tolerance("fp16")
_CLIENTS = 16


def checks(run):
    yield Check("a front is killed", partial(_killed, run), run.problem)
    yield Check("JPEGs decoded on the device", partial(_decoded, run), run.unless_torch)
    yield Check("the speed of each arrangement", partial(_speeds, run), run.unless_torch)


def _on_torch(run, *flags, **options):
    """With one engine and no sizing, so that a server starts quickly and all are alike."""
    return servers.tripod(run, "resnet", "--engine", "torch", "--max-batch", 4 if run.quick else 64, *flags, **options)


def _decodes(placement):
    return any(note.startswith("decodes plain JPEGs") for note in placement["notes"])


def _killed(run):
    cases = cases_for("resnet", run)
    with _on_torch(run, "--fronts", 2) as (server, _), posting(server.port, cases, tolerance(), _CLIENTS) as tally:
        until(lambda: len(tally.answers) >= _CLIENTS or tally.wrong)
        (first, second), started = server.fronts(), time.monotonic()
        first.kill()
        until(lambda: len(server.decoders()) >= 2 and first not in server.fronts() and len(server.fronts()) == 2)
        second.kill()  # Whatever is answered from here on is the new front's.
        answered = len(tally.answers)
        until(lambda: len(tally.answers) >= answered + 2 * _CLIENTS or tally.wrong)
        seconds = time.monotonic() - started
    assert not tally.wrong and len(tally.lost) <= 2 * _CLIENTS, tally.summary()
    return Finding(f"a new front answered within {seconds:.1f} s; with both killed in turn, {tally.summary()}")


def _decoded(run):
    cases = cases_for("resnet", run)
    unreadable = cases[0].jpeg.replace(b"\xff\xdb", b"\xff\xfe")  # Its tables become comments.
    with _on_torch(run, decode="device") as (server, placement):
        if not _decodes(placement):
            raise NotRun(servers.described(placement))
        files = [("image", data) for data in (unreadable, *(case.jpeg for case in cases))]
        bad, *results = server.post("/v1/classify?top_k=0", files=files).raise_for_status().json()["results"]
        with posting(server.port, cases, _DECODED_TOLERANCE, _CLIENTS if run.quick else 192) as tally:
            time.sleep(1 if run.quick else 10)
        decoded = server.metric('tripod_device_jpegs_total{outcome="decoded"}')
    worst = max(relative_difference(each["scores"], case.scores) for each, case in zip(results, cases, strict=True))
    detail = f"answers differ by at most {worst:.2g} of their size; {tally.summary()}; {servers.described(placement)}"
    assert bad.get("error", {}).get("code") == "damaged_image", bad
    assert worst <= _DECODED_TOLERANCE and not tally.wrong and not tally.lost, detail
    assert decoded == len(cases) + len(tally.answers), f"the device decoded only {decoded:.0f}; {detail}"
    return Finding(detail, {"difference": worst})


def _speeds(run):
    fronts = max(2, usual_fronts(host.cpu_count(), has_gpu=True))
    precision = "--precision", "fp16" if run.backend == "cuda" else "fp32"
    ways = {"1 front": (1, "cpu"), f"{fronts} fronts": (fronts, "cpu")}
    if not run.quick:
        ways[f"{fronts} fronts, decoding on the device"] = fronts, "device"
    with ExitStack() as stack:
        targets = {}
        for label, (count, decode) in ways.items():
            tripod = _on_torch(run, *precision, "--fronts", count, decode=decode, tuned=True)
            server, placement = stack.enter_context(tripod)
            is_off = decode == "device" and not _decodes(placement)
            targets[label + " (turned off by its check)" * is_off] = server.port, _DECODED_TOLERANCE
        _, rates, latencies = in_turns(run, targets, cases_for("resnet", run))
    lines = [
        f"{label}: {statistics.median(rates[label]):.1f} requests/s, {ratio(rates[label], rates['1 front']):.2f} "
        f"times one front's, {statistics.median(latencies[label]):.1f} ms alone"
        for label in targets
    ]
    return Finding("; ".join(lines), {"requests_per_second": rates, "one_client_ms": latencies}, RECORDED)

"""A real server's answers for JPEGs, beside the CPU's."""

from functools import partial

from kit import servers
from kit.cases import cases_for
from kit.checks import Check, Finding
from tripod_backends.tolerance import relative_difference, tolerance

_CASES = [("resnet", "fp32"), ("resnet", "fp16"), ("mobilenet", "fp32"), ("vit", "fp16"), ("vit", "fp32")]


def checks(run):
    for name, precision in [*_CASES, ("shufflenet", "fp32")]:
        lacking = run.problem if precision == "fp32" else run.unless_cuda
        left_out = "left out by --quick" if run.quick and name != "resnet" else None
        yield Check(f"{name} at {precision}", partial(_compare, run, name, precision), lacking or left_out)


def _compare(run, name, precision):
    cases = cases_for(name, run)
    # The expected answers are ONNX Runtime's, so a CPU is tested on the engine that it shares with a card.
    engine = "torch" if run.backend == "cpu" else "auto"
    with servers.tripod(run, name, "--precision", precision, "--engine", engine) as (server, placement):
        results = [server.classify(case.jpeg, top_k=0) for case in cases]
        together = server.post("/v1/classify?top_k=0", files=[("image", case.jpeg) for case in cases * 2])
        results += together.raise_for_status().json()["results"]
    assert {(each.get("device"), each.get("fallback")) for each in results} == {(run.device, False)}, results[0]
    assert placement["precision"] == precision, servers.described(placement)
    pairs = zip(results, cases * 3, strict=True)
    worst = max(relative_difference(result["scores"], case.scores) for result, case in pairs)
    detail = f"{len(results)} answers differ by at most {worst:.2g} of their size; {servers.described(placement)}"
    assert worst <= tolerance(precision), detail
    return Finding(detail, {"difference": worst, "placement": placement})

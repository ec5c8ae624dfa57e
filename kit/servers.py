"""Real Tripod servers on the device under test."""

import os
import time
from contextlib import contextmanager

from kit import networks
from tests.support.processes import serving
from tripod_backends import select_device
from tripod_backends.cuda.variants import COMPILED
from tripod_backends.registry import adapter_class

_TUNING_SECONDS = 300


@contextmanager
def tripod(run, name, *flags, env=None, decode="cpu", tuned=False):
    """Gives the server, and the model's placement on the device.

    The CPU decodes unless `decode` says otherwise, since a card's pixels are not close enough for fp32's tolerance.
    With `tuned`, it waits until a card's autotuning has ended, so that no trial disturbs a timing.
    """
    path = networks.file(name, run.work, run.quick)
    with serving(path, "--device", run.device, "--decode", decode, *flags, env=env) as server:

        def placement():
            model = server.get(f"/v1/models/{name}").json()
            placements = [each for each in model["placements"] if each["device"] == run.device]
            assert placements, f"{name} is not on {run.device}: {model['refusals']}"
            return placements[0]

        # Every trial leaves a note, and this is the subject of the last.
        last = "decod" if decode == "auto" else COMPILED.name
        found, deadline = placement(), time.monotonic() + _TUNING_SECONDS
        while tuned and run.backend == "cuda" and not any(last in note for note in found["notes"]):
            if time.monotonic() > deadline:
                found["notes"].append(f"autotuning was still going on after {_TUNING_SECONDS} s")
                break
            time.sleep(1)
            found = placement()
        yield server, found


def described(placement):
    how = f"{placement['engine']}, {placement['precision']}, batches of up to {placement['max_batch']}"
    return "; ".join([how, *placement["notes"]])


def card(run):
    return select_device(run.device, adapter_class(run.backend).devices())


def only_card(run):
    """The environment in which `cuda` is the card under test, as it is in a worker."""
    return {"CUDA_VISIBLE_DEVICES": card(run).uuid} if run.backend == "cuda" else {}


def lacking_peer(run, precision):
    if run.backend not in ("cuda", "cpu"):
        return run.problem or f"plain torch does not run on {run.backend}"
    return run.problem if precision == "fp32" else run.unless_cuda


def with_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}

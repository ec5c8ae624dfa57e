"""Real Tripod servers on the device under test."""

import os
from contextlib import contextmanager

from kit import networks
from tests.support.processes import serving
from tripod_backends import select_device
from tripod_backends.registry import adapter_class


@contextmanager
def tripod(run, name, *flags, env=None):
    """Gives the server, and the model's placement on the device."""
    with serving(networks.file(name, run.work, run.quick), "--device", run.device, *flags, env=env) as server:
        model = server.get(f"/v1/models/{name}").json()
        placements = [each for each in model["placements"] if each["device"] == run.device]
        assert placements, f"{name} is not on {run.device}: {model['refusals']}"
        yield server, placements[0]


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

"""Asks a server that holds microsoft/resnet-50 about a cat."""

import subprocess
import sys

import httpx

from tests.support.pictures import photo
from tests.support.processes import ROOT

CAT = 285


def over_http(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    content = photo("chelsea.png").read_bytes()
    response = httpx.post(f"{url}/v1/classify", content=content, headers=headers, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()["results"][0]


def over_grpc(address, model, key=""):
    """The best class. In a process of its own, since gRPC's threads would stay in the first network that they saw."""
    return int(subprocess.check_output([sys.executable, "-m", __name__, address, model, key], cwd=ROOT, timeout=120))


def _ask(address, model, key):
    import numpy as np
    from tritonclient import grpc

    client, headers = grpc.InferenceServerClient(address), {"authorization": f"Bearer {key}"}
    metadata = client.get_model_metadata(model, headers=headers)
    image = grpc.InferInput(metadata.inputs[0].name, [1], "BYTES")
    image.set_data_from_numpy(np.array([photo("chelsea.png").read_bytes()], dtype=object))
    return client.infer(model, [image], headers=headers).as_numpy(metadata.outputs[0].name).argmax()


if __name__ == "__main__":
    print(_ask(*sys.argv[1:]))

"""What an evicted model's first answer costs, and gRPC beside REST."""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import tritonclient.grpc
import tritonclient.http

from benchmarks.endurance import JPEG, timed
from benchmarks.servers import CLIENTS, free_model
from benchmarks.timing import milliseconds
from tests.support.processes import serving
from tripod.models.prepare import prepare
from tripod_backends import host


def quartiles(first, second):
    low, middle, high = statistics.quantiles([a / b for a, b in zip(first, second, strict=True)])
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def eviction(folder, rounds=41):
    """Two copies of ResNet-18 under a limit that holds one, so each request evicts the other copy first."""
    prepared = asyncio.run(prepare("resnet-18", "timm/resnet18.a1_in1k"))
    for name in "ab":
        shutil.copy(prepared.model.onnx_path, folder / f"{name}.onnx")
    tensor = prepared.model.input.tensor(prepared.model.input.sample(1))

    def open_and_run():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = host.compute_threads()
        session = onnxruntime.InferenceSession(folder / "a.onnx", options, providers=["CPUExecutionProvider"])
        session.run(None, {prepared.model.input.name: tensor})
        return session  # Closing it is not timed.

    ours, theirs = [], []
    with serving(folder, "--device", "cpu", "--memory-limit", "90MiB", "--max-batch", 2, quiet=True) as server:
        for name in "bab":
            server.classify(JPEG, model=name)
        before = server.metric("tripod_model_evictions_total")
        for name in ("ab" * rounds)[:rounds]:
            time.sleep(0.2)
            ours.append(timed(lambda name=name: server.classify(JPEG, model=name))[0])
            time.sleep(0.2)
            theirs.append(timed(open_and_run)[0])
        assert server.metric("tripod_model_evictions_total") - before == rounds
    print(f"evicted ResNet-18: {milliseconds(ours)}; ONNX Runtime opens and runs it in {milliseconds(theirs)}")
    print(f"  {quartiles(ours, theirs)}")


def transports(folder, rounds=9, seconds=3):
    """Triton's own clients, on the server's cores, each send one 224-pixel float32 tensor at a time."""
    tensor = np.random.default_rng(0).uniform(0, 1, (1, 3, 224, 224)).astype(np.float32)
    with serving(f"free={free_model(folder)}", "--device", "cpu", "--grpc-port", 0, quiet=True) as server:
        ports = {tritonclient.http: server.port, tritonclient.grpc: server.grpc_port}
        name, front = server.get("/v2/models/free").json()["inputs"][0]["name"], psutil.Process(server.process.pid)

        def client(module, until):
            given = [module.InferInput(name, tensor.shape, "FP32").set_data_from_numpy(tensor)]
            with module.InferenceServerClient(f"127.0.0.1:{ports[module]}") as own:
                expected, count = own.infer("free", given).get_response(), 1
                while time.monotonic() < until:
                    assert own.infer("free", given).get_response() == expected
                    count += 1
            return count

        rates, costs = {module: [] for module in ports}, {module: [] for module in ports}
        for _ in range(rounds):
            for module in random.sample([*ports], 2):
                started, used = time.monotonic(), sum(front.cpu_times()[:2])
                with ThreadPoolExecutor(CLIENTS) as pool:
                    count = sum(pool.map(client, [module] * CLIENTS, [started + seconds] * CLIENTS))
                rates[module].append(count / (time.monotonic() - started))
                costs[module].append((sum(front.cpu_times()[:2]) - used) / count)
    for module, title in zip(ports, ("REST", "gRPC"), strict=True):
        cost = 1000 * statistics.median(costs[module])
        print(
            f"{title}: {statistics.median(rates[module]):.0f} requests a second, {cost:.2f} ms of the front's CPU each"
        )
    print(f"  gRPC over REST: {quartiles(rates[tritonclient.grpc], rates[tritonclient.http])}")


def main():
    parts = {each.__name__: each for each in (eviction, transports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    print(f"{host.processor_name()} with {host.cpu_count()} cores")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

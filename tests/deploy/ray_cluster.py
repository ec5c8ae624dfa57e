"""Serves on two Ray nodes, and kills one under load."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

import tripod
from tests.support.pictures import flat
from tests.support.processes import until


def main(model):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A proxy would otherwise keep to its own node until that one is full.
    os.environ["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    doomed = cluster.add_node(num_cpus=1)
    ray.init(address=cluster.address, logging_level="error")
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(
        tripod.ray_app({"model": model, "device": "cpu", "decoders": 1, "min_replicas": 2}),
        logging_config={"log_level": "ERROR"},
    )
    http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=30, trust_env=False)
    outcomes, running = [], True

    def client(grey):
        while running:
            try:
                response = http.post("/v1/classify?top_k=0", content=flat(grey))
            except httpx.TransportError:
                response = None
            outcomes.append(bool(response) and response.status_code == 200)
            assert not outcomes[-1] or response.json()["results"][0]["scores"] == [grey] * 12

    workers = set()

    def both_answer():
        device = http.get("/v1/devices").json()["devices"][0]
        workers.update([device["pid"]] if device["images"] else [])
        return len(workers) == 2

    assert http.post("/v1/models/probe/unload").status_code == 403
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, grey) for grey in range(8)]
        try:
            until(both_answer)
            assert all(outcomes)
            cluster.remove_node(doomed, allow_graceful=False)
            killed_at = len(outcomes)
            time.sleep(30)
            until(lambda: len(outcomes) > killed_at + 500 and all(outcomes[-500:]), 120)
        finally:
            running = False
    for each in clients:
        each.result()
    print(f"{outcomes.count(False)} of {len(outcomes)} requests were lost with the node")
    serve.shutdown()
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])

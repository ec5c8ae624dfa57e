"""Sends one Ray replica more requests than it and the proxy's queue may hold."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import tripod
from tests.support.pictures import flat
from tests.support.processes import until

ONGOING, QUEUED, SENT = 2, 3, 40
# A request that is on its way to a replica counts as neither, so Ray holds a few more than the two limits.
MOST_HELD = 2 * (ONGOING + QUEUED)


def main(model):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray import serve

    ray.init(num_cpus=1, include_dashboard=False, logging_level="error")
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    limits = {"max_ongoing_requests": ONGOING, "max_queued_requests": QUEUED, "max_replicas": 1}
    settings = {"model": model, "device": "faulty", "load": "on-demand", "decoders": 1}
    serve.run(tripod.ray_app(settings | limits), logging_config={"log_level": "ERROR"})
    http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False)

    # No request is answered for as long as the model takes to load.
    (loading := Path(os.environ["FAULTS"], "loading")).touch()
    with ThreadPoolExecutor(SENT) as pool:
        sent = [pool.submit(http.post, "/v1/classify", content=flat(1)) for _ in range(SENT)]
        try:
            until(lambda: sum(each.done() for each in sent) >= SENT - MOST_HELD)
        finally:
            loading.unlink()
    statuses = Counter(each.result().status_code for each in sent)
    print(statuses)
    assert statuses.keys() == {200, 503}
    assert http.post("/v1/classify", content=flat(1)).status_code == 200
    serve.shutdown()
    ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])

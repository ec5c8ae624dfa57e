"""A real Prometheus, with the settings and the rules of deploy/compose."""

import re
import subprocess
from contextlib import contextmanager

import httpx
import yaml

from tests.deploy import engine
from tests.support.processes import ROOT, until

COMPOSE = ROOT / "deploy/compose"
URL = "http://127.0.0.1:9090"


def query(expression):
    """Nothing until Prometheus has started."""
    if engine.status_of(f"{URL}/-/ready") != 200:
        return []
    response = httpx.get(f"{URL}/api/v1/query", params={"query": expression}, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()["data"]["result"]


def firing():
    """Each alert's summary, by its name."""
    alerts = httpx.get(f"{URL}/api/v1/alerts", trust_env=False).json()["data"]["alerts"]
    return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in alerts if each["state"] == "firing"}


@contextmanager
def scraping(server, folder, key="none"):
    """Time runs faster: each minute that a rule waits or looks back is two seconds."""
    engine.require("prometheus")
    folder.mkdir()
    rules = re.sub(r"\b(\d+)m\b", lambda found: f"{2 * int(found[1])}s", (COMPOSE / "alerts.yaml").read_text())
    (folder / "alerts.yaml").write_text(rules)
    config = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    job |= {"static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}], "authorization": {"credentials": key}}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    flags = (
        "--config.file=prometheus.yaml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090 --log.level=warn"
    )
    with subprocess.Popen(["prometheus", *flags.split()], cwd=folder) as process:
        try:
            until(lambda: query("count_over_time(tripod_ready[1m]) > 1"))
            yield
        finally:
            process.kill()

"""A real Prometheus scrapes a real server, which is then given each alert's fault."""

import json
import math
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from tests.deploy import engine
from tests.deploy.prometheus import COMPOSE, firing, query, scraping
from tests.support.pictures import flat
from tests.support.processes import ROOT, busy, serving, until
from tests.support.repository import put, rescan, truncated

pytestmark = pytest.mark.deploy

RULES = ROOT / "tests/deploy/alert_timings.yaml"
ON_THE_CARD = "--device", "faulty"


@pytest.fixture
def watched(isolated, faulty, tmp_path):
    """Starts a server of the models a and b, and Prometheus. No alert is on its way while it answers as it should."""
    for name in "ab":
        put(tmp_path / f"models/{name}.onnx", ballast=1024)
    with ExitStack() as stack:

        def start(*flags):
            server = stack.enter_context(serving(tmp_path / "models", *flags, env=faulty))
            server.classify(flat(1), model="a")
            stack.enter_context(scraping(server, tmp_path / "prometheus"))
            assert not query("ALERTS")
            return server

        yield start


def only_these_fire(**words):
    until(lambda: firing().keys() >= words.keys(), 120)
    summaries = firing()
    assert summaries.keys() == words.keys()
    assert all(word in summaries[name] for name, word in words.items()), summaries


def kill_the_worker(server):
    until(lambda: server.device("faulty:0")["state"] == "ready")
    restarts = server.metric("tripod_worker_restarts_total")
    os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
    until(lambda: server.metric("tripod_worker_restarts_total") > restarts)


def test_every_query_of_the_dashboard_has_data_and_every_legend_its_labels(watched, tmp_path):
    server = watched(*ON_THE_CARD, "--fallback", "cpu", "--fronts", 2)
    (tmp_path / "gone").touch()
    os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
    panels = json.loads((COMPOSE / "grafana/dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) > len(panels)
    with busy(server, 2, ("a", "b")):
        for target in targets:
            found = until(lambda t=target: [s for s in query(t["expr"]) if math.isfinite(float(s["value"][1]))])
            legend = target["legendFormat"]
            assert all(legend.count("{{") == sum(f"{{{{{k}}}}}" in legend for k in each["metric"]) for each in found)


def test_the_first_error_of_its_kind_shows_as_a_rate(watched):
    assert watched("--device", "cpu").post("/v1/classify?model=a", content=b"text").status_code == 415
    until(lambda: query('sum by (code) (rate(tripod_errors_total{code="not_an_image"}[1m])) > 0'), 20)


def test_the_metrics_pass_promtool(watched):
    text = watched("--device", "cpu").get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_a_server_that_has_gone(watched):
    watched("--device", "cpu").process.terminate()
    only_these_fire(TripodDown="cannot answer")


@pytest.mark.parametrize(
    ("flags", "alert"), [([], {"TripodDown": "cannot answer"}), (["--fallback", "cpu"], {"TripodOnFallback": "doctor"})]
)
def test_a_card_that_has_gone_and_comes_back(watched, tmp_path, flags, alert):
    server = watched(*ON_THE_CARD, *flags)
    (tmp_path / "gone").touch()
    os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
    wanted = {"TripodDeviceDown", *alert}
    until(lambda: firing().keys() >= wanted, 120)
    assert firing().keys() - {"TripodWorkerRestarting"} == wanted
    assert "faulty:0" in firing()["TripodDeviceDown"]
    (tmp_path / "gone").unlink()
    until(lambda: not firing().keys() & wanted, 120)


def test_a_broken_model(watched, tmp_path):
    server = watched("--device", "cpu")
    truncated(tmp_path / "models/c.onnx")
    rescan(server)
    only_these_fire(TripodModelBroken="Version 1 of c ")


def test_models_that_evict_each_other(watched):
    server = watched("--device", "cpu", "--max-batch", 1, "--memory-limit", "1250KiB")
    with busy(server, 2, ("a", "b")):
        only_these_fire(TripodModelsSwapping="--memory-limit")


def test_a_worker_that_keeps_dying(watched):
    server = watched(*ON_THE_CARD)
    for _ in range(4):
        kill_the_worker(server)
    until(lambda: "faulty:0" in firing().get("TripodWorkerRestarting", ""))


def test_a_full_queue(watched, tmp_path):
    server = watched(*ON_THE_CARD, "--max-queue", 2)
    (tmp_path / "slow").touch()

    def overload():
        statuses = pool.map(lambda _: server.post("/v1/classify?model=a", content=flat(1)).status_code, range(8))
        assert set(statuses) <= {200, 429}
        return firing()

    with ThreadPoolExecutor(8) as pool:
        assert until(overload, 120).keys() == {"TripodOverloaded"}


def test_a_card_with_memory_errors(watched, tmp_path):
    watched(*ON_THE_CARD)
    (tmp_path / "ecc").touch()
    only_these_fire(TripodEccErrors="faulty:0")


def test_images_that_the_model_no_longer_knows(watched):
    server = watched("--device", "cpu")
    with busy(server, 2, ("a",)):
        until(lambda: query("sum(increase(tripod_predictions_total[6h] offset 1m)) > 200"), 180)
    assert not query("ALERTS")

    def unknown():
        assert not any(server.classify(flat(0), model="a", min_score=0.5)["predictions"] for _ in range(100))
        return firing()

    until(unknown, 180)
    only_these_fire(TripodNoneOfTheseRising="a answers none of these")


def test_a_full_disk_under_the_prediction_log(watched):
    server = watched("--device", "cpu", "--prediction-log", "/dev/full")
    with busy(server, 2, ("a",)):
        only_these_fire(TripodPredictionLogDropping="disk")


def test_each_rule_waits_as_long_as_it_says():
    engine.require("promtool")
    subprocess.run(["promtool", "test", "rules", RULES], check=True)
    alerts = [rule["alert"] for rule in yaml.safe_load((COMPOSE / "alerts.yaml").read_text())["groups"][0]["rules"]]
    assert [name for name in alerts if f'alertname="{name}"' not in RULES.read_text()] == []

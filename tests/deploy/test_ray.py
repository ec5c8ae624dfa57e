import os
import subprocess
import sys

import pytest
import yaml

from tests.support import graphs
from tests.support.processes import ROOT, plugins

pytestmark = [pytest.mark.deploy, pytest.mark.needs("ray"), pytest.mark.usefixtures("isolated")]


def run(module, model, env=None):
    """In a process namespace too, so that none of Ray's processes outlives it."""
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, "-m", module, model]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **(env or {})}, timeout=600).returncode


def test_two_nodes_answer_and_losing_one_heals_itself(tmp_path):
    assert run("tests.deploy.ray_cluster", graphs.save(tmp_path)) == 0


def test_overload_is_refused_and_not_queued(tmp_path, faulty):
    assert run("tests.deploy.ray_overload", graphs.save(tmp_path), faulty) == 0


@pytest.mark.needs("torch")
def test_ray_data_takes_its_card_from_ray_and_survives_a_killed_actor(tmp_path):
    assert run("tests.deploy.ray_data", graphs.save(tmp_path), plugins(tmp_path, cuda="fake_cuda:Adapter")) == 0


def test_the_files_fit_rays_schema_and_bound_the_queue():
    from ray.serve.schema import ServeDeploySchema

    kuberay = yaml.safe_load((ROOT / "deploy/ray/kuberay.yaml").read_text())["spec"]["serveConfigV2"]
    plain, on_kubernetes = (
        ServeDeploySchema(**yaml.safe_load(text)).applications[0]
        for text in ((ROOT / "deploy/ray/serve.yaml").read_text(), kuberay)
    )
    assert plain.deployments[0].max_queued_requests == on_kubernetes.args["max_queued_requests"] > 0

import subprocess
import sys

import pytest

from tests.support import graphs
from tests.support.processes import ROOT

pytestmark = [pytest.mark.deploy, pytest.mark.needs("ray")]


def test_two_nodes_answer_and_losing_one_heals_itself(tmp_path):
    """In a network namespace with only loopback, where Ray can reach nothing else."""
    script = 'ip link set lo up && exec "$0" -m tests.deploy.ray_cluster "$1"'
    command = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        script,
        sys.executable,
        graphs.save(tmp_path),
    ]
    assert subprocess.run(command, cwd=ROOT, timeout=600).returncode == 0

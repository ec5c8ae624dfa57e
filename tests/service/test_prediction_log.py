"""The prediction log's writer on bad disks, and the bound on the counter by label. Servers are in test_reloading.py."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.support.processes import until
from tripod.config import load_settings
from tripod.errors import UserError
from tripod.inference import label_counts, prediction_log
from tripod.inference.label_counts import LabelCounts
from tripod.inference.prediction_log import PredictionLog

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes and limits on file sizes")

LINE = b'{"padding": "%b"}\n' % (b"x" * 985)
# The limit on a file's size is the whole process's, so the disk fills up in a child.
FILLING_UP = """
import asyncio, resource, sys, time
from pathlib import Path
from tripod.inference.prediction_log import PredictionLog

dropped, line, most = [], sys.argv[2].encode(), resource.getrlimit(resource.RLIMIT_FSIZE)[1]
resource.setrlimit(resource.RLIMIT_FSIZE, (2500, most))
log = PredictionLog(Path(sys.argv[1]), dropped.append)
for _ in range(10):
    log.append(line)
while sum(dropped) < 8:
    time.sleep(0.01)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
log.append(b'{"last": true}\\n')
asyncio.run(log.close())
print(sum(dropped))
"""


def test_a_full_disk_drops_whole_lines_and_counts_them(tmp_path):
    command = [sys.executable, "-c", FILLING_UP, tmp_path / "log", LINE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (tmp_path / "log").read_bytes() == 2 * LINE + b'{"last": true}\n'
    assert (done.stdout, done.stderr.count("Dropping lines")) == ("8\n", 1)


def test_a_disk_that_does_not_answer_holds_nobody_up(tmp_path, caplog):
    os.mkfifo(pipe := tmp_path / "log")
    dropped, read, sent = [], [], 3 * prediction_log.MOST_WAITING_BYTES // len(LINE)
    log = PredictionLog(pipe, dropped.append)
    for _ in range(sent):
        log.append(LINE)
    assert sum(dropped) > sent // 4 and caplog.text.count("too slow") == 1
    with pipe.open("rb") as file:
        (reader := threading.Thread(target=lambda: read.append(file.read()))).start()
        asyncio.run(log.close())
        reader.join()
    assert read == [LINE * (sent - sum(dropped))]


def test_a_log_that_cannot_be_opened_again_stays_in_its_old_file(tmp_path, caplog):
    (folder := tmp_path / "logs").mkdir()
    log = PredictionLog(folder / "log", pytest.fail)
    log.append(b"1\n")
    until(lambda: (folder / "log").exists())
    moved = folder.rename(tmp_path / "moved")
    log.reopen()
    log.append(b"2\n")
    asyncio.run(log.close())
    assert list(map(json.loads, (moved / "log").read_text().splitlines())) == [1, 2]
    assert "stays in its old file" in caplog.text
    with pytest.raises(UserError, match="--prediction-log"):
        prediction_log.check(folder / "log")


def test_a_config_file_names_the_log_from_its_own_folder(tmp_path):
    (tmp_path / "tripod.toml").write_text('prediction_log = "new.jsonl"')
    assert load_settings({"config": tmp_path / "tripod.toml"}).prediction_log == tmp_path / "new.jsonl"


def by_label(counts):
    return {dict(labels)["label"]: count for (_, _, labels), count in counts.series().items()}


def test_words_from_requests_get_few_series_and_leave_room_for_the_models_own_labels():
    counts = LabelCounts()
    for word in [*map(str, range(5000)), "0"]:
        counts.add("clip", "1", word, is_own=False)
    counts.add("clip", "1", "fox", is_own=True)
    named = dict.fromkeys(map(str, range(100)), 1)
    assert by_label(counts) == {**named, "0": 2, "(other)": 4900, "fox": 1, "": 0}


def test_many_models_share_a_bound_and_every_result_is_counted():
    counts = LabelCounts()
    for model in range(20):
        for label in ["", *map(str, range(1500))]:
            counts.add(str(model), "1", label, is_own=True)
    assert len(counts.series()) <= label_counts.MOST_SERIES + 2 * 20
    assert sum(counts.series().values()) == 20 * 1501

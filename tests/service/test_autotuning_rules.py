"""The rules by which a worker chooses an engine."""

from dataclasses import replace

import pytest

from tripod.worker.autotuning import plan, results
from tripod.worker.autotuning.verdict import Round, Verdict, batch_plan, is_disturbed, judge
from tripod.worker.messages import LoadRequest, Results, Tuning
from tripod_backends import Device, ImageInput, Model
from tripod_backends.variants import Variant, candidates

MODEL = Model(name="m", input=ImageInput(name="x", height=8, width=8), outputs=3)
LOAD_REQUEST = LoadRequest(model=MODEL, activation="none", label_offset=0, longest_seconds=5, fp32_if_lacking=False)
QUICK, SLOW, OTHER = Variant("a", "quick"), Variant("b", "slow", slow_build=True), Variant("c", "other")
WON = Results(winner="slow", winner_builds_slowly=True, losers={"quick": "it lost"})


def rounds(*speeds, disturbed=False):
    return [Round(speed, 1, disturbed) for speed in speeds]


@pytest.mark.parametrize(
    ("timed", "outcome"),
    [
        (rounds(1.5, 1.5, 1.5), None),
        (rounds(1.5, 1.4, 1.3, 1.2), (True, True)),
        (rounds(0.5, 0.6, 0.7, 0.8), (False, True)),
        (rounds(1.5, 1.4, 1.3, 1.1), None),
        (rounds(*[1.1] * 6, 0.2), (True, True)),
        (rounds(*[1.02] * 7), (False, True)),
        (rounds(2, 2, 2, 2, 0.9, 0.9, 0.9)[::-1], (False, True)),
        (rounds(*[0.5] * 8, disturbed=True) + rounds(*[1.5] * 4), (True, True)),
        (rounds(*[0.5] * 14, disturbed=True), None),
        (rounds(*[0.5] * 15, disturbed=True), (False, False)),
        (rounds(*[1.5] * 15, disturbed=True), (True, False)),
    ],
)
def test_a_challenger_must_win_clearly_and_only_a_quiet_host_has_the_last_word(timed, outcome):
    verdict = judge(timed)
    assert (verdict and (verdict.challenger_wins, verdict.final)) == outcome


@pytest.mark.parametrize(
    ("taken", "processors", "threads", "disturbed"),
    [(0.2, 2, 2, False), (1, 2, 2, True), (40, 64, 2, False), (63, 64, 2, True), (7, 16, 8, False), (14, 16, 1, False)],
)
def test_other_programs_disturb_only_when_they_leave_too_few_processors(taken, processors, threads, disturbed):
    assert is_disturbed(taken_processors=taken, processors=processors, threads=threads) == disturbed


@pytest.mark.parametrize(
    ("seconds", "max_batch", "batches"), [(0.025, 8, (8, 1)), (0.1, 8, (2, 1)), (5, 1, (1, 1)), (1e-4, 128, (128, 9))]
)
def test_a_turn_keeps_requests_waiting_only_briefly(seconds, max_batch, batches):
    assert batch_plan(seconds, max_batch, 0.25) == batches


@pytest.mark.parametrize(
    ("changes", "stored", "start"),
    [
        ({"autotune": "at_once"}, Results(), None),
        ({"autotune": "at_once"}, WON, "slow"),
        ({"autotune": "when_busy"}, WON, None),
        ({"autotune": "when_busy"}, Results(winner="other"), "other"),
        ({"autotune": "at_once", "after_loss": True, "tuning": Tuning(results=WON)}, WON, None),
        ({"autotune": "at_once", "after_loss": True, "tuning": Tuning()}, Results(winner="other"), "other"),
        ({"autotune": "at_once", "after_loss": True}, Results(winner="other"), None),
    ],
)
def test_a_load_starts_on_the_winner_unless_it_is_awaited_or_has_just_crashed(changes, stored, start):
    load_request = replace(LOAD_REQUEST, **changes)
    assert plan.starting_variant(load_request, plan.resumed(load_request, stored)) == start


def test_the_winner_is_tried_first_and_nothing_twice():
    def following(tuning):
        found = plan.next_candidate(tuning, candidates(MODEL, [OTHER, SLOW]))
        return found and found.model.variant

    assert following(Tuning()) == "other"
    assert following(Tuning(results=WON)) == "slow"
    lost = plan.judged(Tuning(), QUICK, OTHER, Verdict(False, 0.5, True))
    assert (following(lost), lost.notes) == ("slow", ["other ran 0.50 times as fast as quick"])
    for end in (plan.bar, plan.refuse, plan.leave_out):
        assert following(end(lost, "slow", "it failed")) is None


def test_a_winner_that_crashes_gives_the_others_their_chance_again():
    load_request = replace(LOAD_REQUEST, after_loss=True, tuning=Tuning(results=WON, trying="slow"))
    found = plan.resumed(load_request, WON).results
    assert (found.winner, found.losers, [*found.barred]) == (None, {}, ["slow"])
    assert plan.resumed(replace(load_request, after_loss=False), WON) == Tuning(results=WON)


def test_an_engine_is_left_out_after_three_workers_were_lost_on_it():
    tuning, left_out = Tuning(results=WON), []
    for _ in range(3):
        tuning = plan.resumed(replace(LOAD_REQUEST, after_loss=True, tuning=replace(tuning, moved_to="slow")), WON)
        left_out.append([*tuning.left_out])
    assert (left_out, tuning.results) == ([[], [], ["slow"]], WON)


def test_results_belong_to_one_model_device_and_driver(tmp_path, monkeypatch):
    device = Device(id="cpu", backend="cpu", name="2 threads", kind="cpu", total_bytes=1)
    (file := tmp_path / "model.onnx").write_text("a")
    model = replace(MODEL, onnx_path=file)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    paths = [results.path_for(model, device), results.path_for(model, replace(device, name="4 threads"))]
    assert results.path_for(replace(model, name="renamed", max_batch=4), device) == paths[0]
    for changed in (file, tmp_path / "new.icd"):
        changed.write_text("other")
        paths.append(results.path_for(model, device))
    assert len(set(paths)) == 4


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"winner": "a", "losers": 3}', b'{"later": 1}', b"\xff"])
def test_damaged_results_are_none(tmp_path, content):
    path = tmp_path / "results.json"
    assert results.write(path, WON) is None
    assert results.read(path) == WON
    path.write_bytes(content)
    assert results.read(path) == Results()
    assert "cannot be written" in results.write(path / "inside.json", WON)

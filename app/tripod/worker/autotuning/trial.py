"""One trial: a challenger is built, checked against the incumbent and timed, and takes its place if it is faster."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tripod.worker.autotuning import plan, results, rounds
from tripod.worker.autotuning.rehearsal import Crashed, Interrupted, rehearse
from tripod.worker.autotuning.verdict import Verdict
from tripod.worker.batcher import Batcher
from tripod.worker.checks import load_challenger
from tripod.worker.messages import Broken, Retuned, Tuning
from tripod_backends import Adapter, BackendError, Candidate, DeviceLost, OutOfMemory, UnsupportedModel
from tripod_backends.toolkit import brief, host, size_text

_DEVICE_DECODING = "JPEG decoding on the device"
_LEAST_HUNG_SECONDS = 10
_LOAD_SECONDS = 300
# While a model is loaded on the host, its file, its parsed graph and its packed weights are all in memory.
_HOST_COPIES = 3


class Trial:
    """Tries one variant of one model. A worker runs one trial at a time, and no load or unload beside it."""

    def __init__(self, adapter: Adapter, batcher: Batcher, key: str, path: Path, stop: threading.Event) -> None:
        self._adapter, self._batcher, self._key, self._path, self._stop = adapter, batcher, key, path, stop
        self._resident = batcher.residents[key]
        self._tuning = self._resident.loaded.tuning

    def run(self, *, again: bool = False) -> bool:
        """Returns False if nothing is left to try. With `again`, what a busy host left undecided is tried too."""
        if again:
            self._tuning = replace(self._tuning, postponed={})
        if candidate := plan.next_candidate(self._tuning, self._resident.session.candidates):
            name = candidate.variant.name
        elif self._may_decode():
            name = _DEVICE_DECODING
        else:
            return False
        try:
            self._report(self._try_engine(candidate) if candidate else self._try_decoding())
        except Interrupted:
            self._report(self._tuning)
        except Crashed as error:
            self._report(plan.bar(self._tuning, name, str(error)))
        except DeviceLost as error:
            self._report(plan.bar(self._tuning, name, f"it spoilt its worker ({brief(error)})"))
            self._batcher.notices.put(Broken(f"trying {name} spoilt it: {error}"))
            self._stop.set()
        except OutOfMemory as error:
            reason = f"{brief(error).partition('; ')[0]}; raise --memory-limit to have it tried"
            self._report(plan.leave_out(self._tuning, name, reason))
        except UnsupportedModel as error:
            self._report(plan.refuse(self._tuning, name, brief(error).partition(". Use ")[0]))
        except Exception as error:
            if not isinstance(error, BackendError | OSError):
                traceback.print_exception(error)
            self._report(plan.leave_out(self._tuning, name, brief(error)))
        return True

    def _try_engine(self, candidate: Candidate) -> Tuning:
        incumbent, variant = self._resident, candidate.variant
        model = replace(candidate.model, max_batch=incumbent.loaded.max_batch)
        load_request = replace(incumbent.load_request, model=model, known=None)
        device, memory = self._adapter.device, self._adapter.memory()
        free_bytes = memory.limit_bytes - memory.used_bytes
        if device.host_memory and (needed_bytes := _HOST_COPIES * model.weight_bytes) > free_bytes:
            raise OutOfMemory(f"loading it takes {size_text(needed_bytes)} and {size_text(free_bytes)} is left")
        if variant.slow_build:
            alone = replace(
                load_request, autotune="off", longest_seconds=_LOAD_SECONDS, device_framing=None, features=0
            )
            hung_seconds = max(_LEAST_HUNG_SECONDS, 3 * load_request.longest_seconds)
            rehearse(device, alone, free_bytes, hung_seconds, self._stop)
        self._report(self._tuning, trying=variant.name)
        thread = ThreadPoolExecutor(1, self._key)
        try:
            session, loaded = thread.submit(
                load_challenger, self._adapter, load_request, incumbent.session, incumbent.loaded
            ).result(_LOAD_SECONDS)
        except TimeoutError:
            raise DeviceLost(f"its load hung for {_LOAD_SECONDS} s") from None
        loser = challenger = replace(incumbent, session=session, loaded=loaded, thread=thread)
        try:
            tuning = self._tuning
            wins = variant.name == tuning.results.winner
            if not wins:
                seconds = incumbent.loaded.seconds_per_image
                verdict = self._compare(
                    *(rounds.engine_timer(self._adapter, r, seconds) for r in (incumbent, challenger))
                )
                assert incumbent.session.variant
                tuning, wins = plan.judged(tuning, incumbent.session.variant, variant, verdict), verdict.challenger_wins
            if wins:
                self._batcher.exchange(self._key, challenger)
                self._resident, loser = challenger, incumbent
                tuning = replace(tuning, moved_to=variant.name if variant.slow_build else None)
        finally:
            with loser.thread:
                loser.thread.submit(loser.session.close).result()
        return tuning

    def _compare(self, incumbent: rounds.Timer, challenger: rounds.Timer) -> Verdict:
        threads = host.compute_threads() if self._adapter.device.kind == "cpu" else 1
        return rounds.compare(self._batcher, incumbent, challenger, threads=threads, stop=self._stop)

    def _may_decode(self) -> bool:
        """Returns whether decoding JPEGs on the device is still to be timed, the operator having left that open."""
        resident, tuning = self._resident, self._tuning
        done = {*tuning.remarks, *tuning.left_out, *tuning.results.losers, *tuning.results.barred}
        is_open = resident.load_request.decode == "auto" and self._adapter.device.kind == "gpu"
        return is_open and resident.session.jpeg_decoder is not None and _DEVICE_DECODING not in done

    def _try_decoding(self) -> Tuning:
        from tripod.worker import jpegs  # Other workers need no Pillow.
        from tripod.worker.autotuning.decoding import decoding_timers

        resident, framing = self._resident, self._resident.load_request.device_framing
        assert framing is not None
        self._report(self._tuning, trying=_DEVICE_DECODING)
        checked = resident.thread.submit(jpegs.checked, resident.session, resident.loaded, framing).result()
        works, note = checked.decodes_jpegs, checked.notes[-1]
        if works:
            verdict = self._compare(*decoding_timers(self._adapter, resident))
            works = verdict.challenger_wins
            speed = (
                f"with decoding on the device, JPEGs ran {verdict.speed:.2f} times as fast as with the cpu's decoders"
            )
            note = f"{note}; {speed}" if works else f"decodes on the cpu, because {speed}"
        self._resident = replace(resident, loaded=replace(resident.loaded, decodes_jpegs=works))
        return replace(self._tuning, remarks={**self._tuning.remarks, _DEVICE_DECODING: note})

    def _report(self, tuning: Tuning, *, trying: str | None = None) -> None:
        """Saves the state of autotuning, and waits until the supervisor has it too.

        The supervisor's copy survives if the trial kills the worker.
        """
        if tuning.results != self._tuning.results and (problem := results.write(self._path, tuning.results)):
            tuning = replace(tuning, remarks={**tuning.remarks, "cache": problem})
        loaded = self._resident.loaded.tuned(replace(tuning, trying=trying))
        self._tuning, self._resident = tuning, replace(self._resident, loaded=loaded)
        self._batcher.residents[self._key] = self._resident
        if self._resident.load_request.autotune != "manual":
            self._batcher.notices.put(Retuned(self._key, loaded))
            self._batcher.notices.join()

"""Lets the card choose a model's variant and, unless the operator has, its batch size."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tripod_backends import host
from tripod_backends.cuda import sizing
from tripod_backends.cuda.context import Context
from tripod_backends.cuda.fitting import Fitter
from tripod_backends.cuda.ledger import Ledger
from tripod_backends.cuda.variants import variants_for
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, UnsupportedModel
from tripod_backends.memo import LoadAgain
from tripod_backends.model import Batch, Model, Scores
from tripod_backends.seam import Session
from tripod_backends.tolerance import relative_difference, tolerance
from tripod_backends.variants import Variant

_ROUNDS = 3
_BATCHES_A_ROUND = 4
_ENOUGH_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class _Timing:
    images: int
    seconds_per_image: float


class Race:
    """One load of one model. Only one variant is on the card at a time, so racing needs no memory of its own."""

    def __init__(self, model: Model, context: Context, ledger: Ledger) -> None:
        self._model, self._context, self._ledger = model, context, ledger
        self._fitter = Fitter(model, context, ledger)
        self._variants, barred = variants_for(model), dict(model.memo.barred)
        self._refusals: dict[Variant, tuple[type[BackendError], str]] = {
            variant: (UnsupportedModel, barred[variant.name]) for variant in self._variants if variant.name in barred
        }

    def run(self) -> Session:
        model, memo = self._model, self._model.memo
        most = min(model.max_batch, memo.batch or model.max_batch)
        # A model that is only being fitted at batch 1 will be loaded again, and raced then.
        hurried = memo.brief or (memo.sizes_batch and most == 1)
        for variant in self._left():
            if variant.name == memo.winner and (session := self._final(variant, most)):
                return self._noted(session, most, memo.notes)
        sizes_batch = memo.sizes_batch and memo.batch is None and not hurried
        timings: dict[Variant, _Timing] = {}
        if sizes_batch or (len(self._left()) > 1 and not hurried):
            timings, most = self._heats(most, sizes_batch)
        for variant in sorted(self._left(), key=lambda each: timings[each].seconds_per_image if timings else 0):
            if session := self._final(variant, timings[variant].images if timings else most):
                notes = self._verdict(variant, timings)
                batch = most if sizes_batch else memo.batch
                session.memo = memo if hurried else replace(memo, winner=variant.name, batch=batch, notes=notes)
                return self._noted(session, most, notes)
        self._context.release_cache()
        raise self._failure()

    def _left(self) -> list[Variant]:
        return [variant for variant in self._variants if variant not in self._refusals]

    def _heats(self, most: int, sizes_batch: bool) -> tuple[dict[Variant, _Timing], int]:
        """The first variant that runs finds the batch size, and the others are timed at that."""
        timings: dict[Variant, _Timing] = {}
        for variant in self._left():
            with self._trying(variant):
                if sizes_batch and not timings:
                    timings[variant] = self._grown(variant)
                    most = timings[variant].images
                else:
                    timings[variant] = self._timed(variant, most)
        return timings, most

    def _grown(self, variant: Variant) -> _Timing:
        ceiling = sizing.default_ceiling(self._model, self._ledger.budget.free_bytes)
        wanted: int | None = min(sizing.FIRST_TIMED_IMAGES, ceiling)
        found: dict[int, float] = {}
        while wanted:
            timing = self._timed(variant, wanted)
            found[timing.images] = timing.seconds_per_image
            wanted = sizing.next_batch(found, ceiling) if timing.images == wanted else None
        best = sizing.best_batch(found)
        return _Timing(best, found[best])

    def _timed(self, variant: Variant, images: int) -> _Timing:
        """The least of a few rounds, since other models may be answering meanwhile."""
        with closing(self._fitter.load(variant, images, one_size=True)) as session:
            self._check(session)
            work = partial(_keep_busy, session, self._model.input.sample(session.max_batch))
            rounds: list[float] = []
            while len(rounds) < _ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
                rounds.append(self._context.seconds(work))
            return _Timing(session.max_batch, min(rounds) / _BATCHES_A_ROUND / session.max_batch)

    def _final(self, variant: Variant, max_batch: int) -> Session | None:
        with self._trying(variant):
            session = self._fitter.load(variant, max_batch)
            try:
                self._check(session)
            except BaseException:
                session.close()
                raise
            session.memo = self._model.memo
            return session
        return None

    @contextmanager
    def _trying(self, variant: Variant) -> Iterator[None]:
        """A variant's failure is its own, even if it takes the context with it."""
        if self._refusals:
            self._context.release_cache()  # What they left behind.
        try:
            try:
                yield
            except DeviceLost:
                raise
            except BackendError as error:
                self._context.check_after(error)
                self._refusals[variant] = type(error), str(error)
        except LoadAgain:
            raise
        except DeviceLost as error:
            if self._left() == [variant]:
                raise
            memo = replace(self._model.memo, barred=(*self._model.memo.barred, (variant.name, str(error))))
            raise LoadAgain(f"{self._model.name} needs a new worker, without {variant.name}: {error}", memo) from error

    @cached_property
    def _expected(self) -> Scores:
        from tripod_backends.engines.ort import OrtSession

        # One image at a time, whatever the batch does to them.
        pixels, model = self._model.input.sample(2), replace(self._model, precision="fp32")
        with closing(OrtSession(model, threads=host.compute_threads(), max_batch=1)) as session:
            return np.concatenate([session.run(image[None]) for image in pixels])

    def _check(self, session: Session) -> None:
        """With a choice of variants, one that differs from the CPU may not win. The server checks a lone one."""
        model = self._model
        if len(self._variants) == 1:
            return
        count = min(2, session.max_batch)
        difference = relative_difference(session.run(model.input.sample(2)[:count]), self._expected[:count])
        if difference > tolerance(model.precision, model.input.dtype, quantised=model.quantised):
            remedy = "check its weights, call eval() and export it again"
            raise UnsupportedModel(
                f"its scores at {model.precision} differ from the cpu's by {difference:.2g} of their size; "
                f"{remedy if model.precision == 'fp32' else 'use --precision fp32'}"
            )

    def _verdict(self, winner: Variant, timings: dict[Variant, _Timing]) -> tuple[str, ...]:
        notes = []
        if own := timings.get(winner):
            margins = [
                f", {timing.seconds_per_image / own.seconds_per_image:.2f} times as fast as {variant.name}"
                for variant, timing in timings.items()
                if variant != winner
            ]
            speed = f"{1 / own.seconds_per_image:.0f} images a second in batches of {own.images}"
            notes.append(f"{winner.name} ran {speed}{''.join(margins)}")
        notes += [f"not on {variant.name}, because {reason}" for variant, (_, reason) in self._refusals.items()]
        return tuple(notes)

    def _noted(self, session: Session, wanted: int, notes: tuple[str, ...]) -> Session:
        session.notes = [*notes, *session.notes]
        if session.max_batch < wanted:
            lowered = f"max_batch is {session.max_batch} and not {wanted}, for want of memory; raise --memory-limit"
            session.notes = [*session.notes, lowered]
        return session

    def _failure(self) -> BackendError:
        kinds, reasons = zip(*self._refusals.values(), strict=True)
        if len(set(reasons)) == 1:
            failure: BackendError = (UnsupportedModel if kinds[0] is InferenceFailed else kinds[0])(reasons[0])
            return failure
        text = ". ".join(f"On {variant.name}: {reason}" for variant, (_, reason) in self._refusals.items())
        return (OutOfMemory if OutOfMemory in kinds else UnsupportedModel)(f"no engine runs {self._model.name}. {text}")


def _keep_busy(session: Session, batch: Batch) -> None:
    started: deque[Callable[[], Scores]] = deque()
    for _ in range(_BATCHES_A_ROUND):
        if len(started) == session.in_flight:
            started.popleft()()
        started.append(session.start(batch))
    for collect in started:
        collect()

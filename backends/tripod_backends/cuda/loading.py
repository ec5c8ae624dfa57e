"""Loads a model on a card in the first variant that works, and finds its batch size unless the operator named one.

The other variants are offered to the worker, whose autotuner times them while the model answers.
"""

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from tripod_backends import host
from tripod_backends.cuda import sizing
from tripod_backends.cuda.context import Context
from tripod_backends.cuda.fitting import Fitter
from tripod_backends.cuda.ledger import Ledger
from tripod_backends.cuda.variants import variants_for
from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, UnsupportedModel
from tripod_backends.load_state import RestartRequired
from tripod_backends.model import Model, Scores
from tripod_backends.seam import Session
from tripod_backends.timing import run_batches
from tripod_backends.tolerance import relative_difference, tolerance
from tripod_backends.variants import SMALL_MODEL_BYTES, Variant, candidates, named

_ROUNDS = 3
_BATCHES_A_ROUND = 4
_ENOUGH_SECONDS = 0.5


class Loader:
    """Carries out one load of one model on a card."""

    def __init__(self, model: Model, context: Context, ledger: Ledger) -> None:
        self._model, self._context, self._ledger = model, context, ledger
        self._fitter = Fitter(model, context, ledger)
        self._variants, barred = variants_for(model), dict(model.memo.failed_variants)
        self._wanted = [named(model, self._variants)] if model.variant else self._first_choices()
        self._refusals: dict[Variant, tuple[type[BackendError], str]] = {
            variant: (UnsupportedModel, barred[variant.name]) for variant in self._variants if variant.name in barred
        }

    def _first_choices(self) -> list[Variant]:
        """Returns the variants that are quick to build, so that no request waits for a slow build."""
        return [variant for variant in self._variants if not variant.slow_build]

    def run(self) -> Session:
        for variant in self._left(self._wanted):
            if session := self._try(variant):
                session.variant = variant
                is_large = self._model.weight_bytes >= SMALL_MODEL_BYTES
                others = [v for v in self._left(self._variants) if v != variant and (is_large or not v.slow_build)]
                session.candidates = candidates(replace(self._model, memo=session.memo or self._model.memo), others)
                refused = [f"not on {each.name}, because {reason}" for each, (_, reason) in self._refusals.items()]
                session.notes = [*session.notes, *refused]
                return session
        self._context.release_cache()
        raise self._failure()

    def _left(self, variants: list[Variant]) -> list[Variant]:
        return [variant for variant in variants if variant not in self._refusals]

    def _try(self, variant: Variant) -> Session | None:
        """Loads one variant, or returns None if it fails.

        If the failure kills the context, the model is loaded again in a new worker, without that variant.
        """
        if self._refusals:
            self._context.release_cache()  # What the refused variants left behind.
        try:
            try:
                return self._sized(variant)
            except DeviceLost:
                raise
            except BackendError as error:
                self._context.check_after(error)
                self._refusals[variant] = type(error), str(error)
                return None
        except RestartRequired:
            raise
        except DeviceLost as error:
            if self._left(self._first_choices()) == [variant]:
                raise
            memo = replace(
                self._model.memo, failed_variants=(*self._model.memo.failed_variants, (variant.name, str(error)))
            )
            raise RestartRequired(
                f"{self._model.name} needs a new worker, without {variant.name}: {error}", memo
            ) from error

    def _sized(self, variant: Variant) -> Session:
        model, memo = self._model, self._model.memo
        most = min(model.max_batch, memo.tuned_batch or model.max_batch)
        # A model that is only being fitted at batch 1 will be loaded again, and sized then.
        if memo.auto_batch and memo.tuned_batch is None and not memo.short_lived and most > 1:
            most, seconds = self._best_batch(variant)
            note = f"{variant.name} ran {1 / seconds:.0f} images a second in batches of {most}"
            memo = replace(memo, tuned_batch=most, notes=(note,))
        session = self._checked(self._fitter.load(variant, most))
        session.memo, session.notes = memo, [*memo.notes, *session.notes]
        if session.max_batch < most:
            lowered = f"max_batch is {session.max_batch} and not {most}, for want of memory; raise --memory-limit"
            session.notes = [*session.notes, lowered]
        return session

    def _best_batch(self, variant: Variant) -> tuple[int, float]:
        """Times rising batch sizes. Returns the size to serve with, and the seconds for each image at that size."""
        ceiling = sizing.default_ceiling(self._model, self._ledger.budget.free_bytes)
        wanted: int | None = min(sizing.FIRST_TIMED_IMAGES, ceiling)
        found: dict[int, float] = {}
        while wanted:
            images, seconds = self._timed(variant, wanted)
            found[images] = seconds
            wanted = sizing.next_batch(found, ceiling) if images == wanted else None
        best = sizing.best_batch(found)
        return best, found[best]

    def _timed(self, variant: Variant, images: int) -> tuple[int, float]:
        """Times one batch size.

        Returns the size that fitted, and its seconds for each image. The quickest of a few rounds counts, since other
        models may be running.
        """
        with closing(self._checked(self._fitter.load(variant, images, one_size=True))) as session:
            work = partial(run_batches, session, [self._model.input.sample(session.max_batch)] * _BATCHES_A_ROUND)
            rounds: list[float] = []
            while len(rounds) < _ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
                rounds.append(self._context.seconds(work))
            return session.max_batch, min(rounds) / _BATCHES_A_ROUND / session.max_batch

    @cached_property
    def _expected(self) -> Scores:
        from tripod_backends.engines.ort import OrtSession

        # One image at a time, whatever the batch does to them.
        pixels, model = self._model.input.sample(2), replace(self._model, precision="fp32")
        with closing(OrtSession(model, threads=host.compute_threads(), max_batch=1)) as session:
            return np.concatenate([session.run(image[None]) for image in pixels])

    def _checked(self, session: Session) -> Session:
        """Closes and refuses a variant whose scores differ from the cpu's.

        A torch module with no ONNX form is checked by the server instead.
        """
        model, count = self._model, min(2, session.max_batch)
        if len(self._variants) == 1 or model.onnx_path is None:
            return session
        try:
            difference = relative_difference(session.run(model.input.sample(2)[:count]), self._expected[:count])
            if difference > tolerance(model.precision, model.input.dtype, quantised=model.quantised):
                remedy = "check its weights, call eval() and export it again"
                raise UnsupportedModel(
                    f"its scores at {model.precision} differ from the cpu's by {difference:.2g} of their size; "
                    f"{remedy if model.precision == 'fp32' else 'use --precision fp32'}"
                )
        except BaseException:
            session.close()
            raise
        return session

    def _failure(self) -> BackendError:
        refusals = {variant: self._refusals[variant] for variant in self._wanted}
        kinds, reasons = zip(*refusals.values(), strict=True)
        if len(set(reasons)) == 1:
            failure: BackendError = (UnsupportedModel if kinds[0] is InferenceFailed else kinds[0])(reasons[0])
            return failure
        text = ". ".join(f"On {variant.name}: {reason}" for variant, (_, reason) in refusals.items())
        return (OutOfMemory if OutOfMemory in kinds else UnsupportedModel)(f"no engine runs {self._model.name}. {text}")

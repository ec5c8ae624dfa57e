"""torch.cuda's streams, events and graphs on the CPU. Work is done as late as CUDA's rules allow.

An operation on a stream gives a result full of NaN, and is computed only when something waits for it. So a missing
wait gives wrong scores every time, where a card would give them now and then.
"""

import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_WAITING = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal")


class Card:
    """What the streams of one process share. Its clock moves by the `cost` of each operation."""

    def __init__(self, on_wait):
        self.on_wait = on_wait
        self.lock = threading.RLock()
        self.local = threading.local()
        self.streams = {}
        self.seconds = 0.0
        self.cost = lambda operation, result: 1e-5
        self.sync_mode = 0
        self.capture = self.workspace = None
        self.replays = self.failed_captures = 0
        self.on_capture = lambda: None
        self._handles = count(1)

    def current(self):
        return getattr(self.local, "stream", None)

    def touch(self):
        """Any call that a capture on another thread would not allow."""
        if self.capture and self.capture.thread != threading.get_ident():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def use_workspace(self):
        """cuBLAS's. One that a capture makes lives in that graph's pool, and lasts as long."""
        self.workspace = self.workspace or SimpleNamespace(pool=self.capture and self.capture.pool, freed=False)
        if self.capture:
            self.capture.workspaces.append(self.workspace)

    def clear_workspace(self):
        if self.workspace:
            self.workspace.freed, self.workspace = True, None

    def new_stream(self, *_, priority=0):
        stream = Stream(self, next(self._handles))
        self.streams[stream.cuda_stream] = stream
        return stream

    def synchronize(self, *_):
        for stream in list(self.streams.values()):
            stream.finish()

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current(), stream
        try:
            with _Deferring(self) if before is None else nullcontext():
                yield
        finally:
            self.local.stream = before

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode="global"):
        self.synchronize()
        graph.pool = pool
        graph.thread, graph.error_mode, self.capture = threading.get_ident(), capture_error_mode, graph
        try:
            with self.stream(stream):
                self.on_capture()
                yield
        except torch.OutOfMemoryError:
            raise
        except BaseException:
            graph.spoilt = True
            raise
        finally:
            self.capture = None
            if graph.spoilt:
                self.failed_captures += 1
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


class Stream:
    def __init__(self, card, handle):
        self._card, self.cuda_stream = card, handle
        self._work, self.queued, self._done = deque(), 0, 0

    def put(self, work):
        self._card.touch()
        with self._card.lock:
            self._work.append(work)
            self.queued += 1

    def finish(self, until=None):
        with self._card.lock, _disable_current_modes(), torch.inference_mode():
            while self._done < (self.queued if until is None else until):
                self._done += 1
                self._work.popleft()()

    synchronize = finish

    def wait_stream(self, other):
        until = other.queued
        self.put(lambda: other.finish(until))


class Event:
    def __init__(self, card, **_):
        self._card, self._stream = card, None

    def record(self, stream):
        stream.put(lambda: setattr(self, "seconds", self._card.seconds))
        self._stream, self._until = stream, stream.queued

    def synchronize(self):
        self._card.touch()
        self._card.on_wait()
        if self._stream:
            self._stream.finish(self._until)

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


class Graph:
    """Like a real graph, it repeats tensor operations on the same buffers and runs no Python."""

    def __init__(self, card):
        self._card, self.work, self.workspaces, self.spoilt = card, [], [], False

    def __del__(self):
        self._card.clear_workspace()

    def replay(self):
        if any(each.freed and each.pool is not self.pool for each in self.workspaces):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self._card.replays += 1
        for work in self.work:
            self._card.current().put(work)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class _Deferring(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        """torch would otherwise import its compiler, which takes seconds, only to keep it away from this class."""
        return False

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        card, options, name = self._card, options or {}, operation.__name__.partition(".")[0]
        if name in _WAITING:
            self._wait()
            return operation(*arguments, **options)
        if name in ("linear", "matmul", "mm", "addmm"):
            card.use_workspace()
        if operation._schema.is_mutable:
            result, made = options.get("out", arguments[0]), []
        else:
            result = operation(*arguments, **options)
            read = {each.untyped_storage().data_ptr() for each in _tensors((arguments, options))}
            made = [each for each in _tensors(result) if each.untyped_storage().data_ptr() not in read]
            for each in made:
                if each.is_floating_point():
                    each.fill_(torch.nan)
            if not made or name.startswith(("empty", "new_empty")):
                return result

        def work():
            values = operation(*arguments, **options)
            card.seconds += card.cost(name, _tensors(result)[0])
            if made:
                for kept, new in zip(_tensors(result), _tensors(values), strict=True):
                    kept.copy_(new)

        card.touch()
        (card.capture.work.append if card.capture else card.current().put)(work)
        return result

    def _wait(self):
        card = self._card
        if card.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if card.capture:
            card.capture.spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        card.current().finish()

"""dist_checkpointing.save(), as these steps:

agree to start -> plan (upstream's) -> write -> agree on the result -> commit
"""

import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ... import metrics
from ...distributed.attempt import Attempt
from ...distributed.lockstep import LockStep
from ...errors import Retryable
from ...log import logger
from ...patching import gates
from ...transfer import buffers
from . import calls, destination, plans, writer

_local = threading.local()


def gate(module: ModuleType) -> None:
    wanted = "sharded_state_dict checkpoint_dir sharded_strategy async_sharded_save"
    gates.need_parameters(module.save, wanted)
    gates.need(gates.words(module.save), "save_config finalize_fns", "save()")
    gates.need_parameters(module.save_config, "config checkpoint_dir")


def package_gate(package: ModuleType) -> None:
    gate(package.serialization)


@calls.outermost_only
def save(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    if not dist.is_initialized():
        return wrapped(*args, **kwargs)
    return _Save(wrapped, gates.bind(wrapped, args, kwargs)).run()


def save_config(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Upstream writes the marker in place. It is held back in the stage until the commit."""
    claim = getattr(_local, "claim", None)
    if claim is None:
        return wrapped(*args, **kwargs)
    claim.stage.create()
    return wrapped(gates.bind(wrapped, args, kwargs).arguments["config"], claim.stage.new)


class _Save:
    def __init__(self, upstream: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self._upstream, self._call = upstream, call
        self._state = call.arguments["sharded_state_dict"]
        self._path = call.arguments["checkpoint_dir"]
        self._strategy = call.arguments["sharded_strategy"]
        self._is_async = bool(call.arguments["async_sharded_save"])
        self._what = f"saving {calls.shown(self._path)}"
        self._unstaged = _why_unstaged(self._path, self._strategy)
        self._order = writer.Order()
        self._claim: destination.Claim | None = None
        self._began = time.monotonic()
        self._pause = 0.0
        self._retries = 0
        self._totals: tuple[int, str] | None = None

    def run(self) -> Any:
        try:
            request = LockStep(
                self._what,
                subgroups=calls.subgroups(self._strategy),
                # Without a stage, what an attempt wrote cannot be told from what was there.
                retry=not self._unstaged,
                rollback=self._undo,
                clean_up=self._tidy,
                error=calls.error_class(),
            ).run(self._attempt)
        finally:
            # A request lives on in its queue, and must not keep the caller's tensors alive.
            self._state = None
            self._call.arguments.clear()
        self._pause = time.monotonic() - self._began
        if self._is_async:
            request.finalize_fns[:] = [
                functools.partial(self._finalize, list(request.finalize_fns))
            ]
        else:
            self._report()
        return request

    def _attempt(self, attempt: Attempt) -> Any:
        self._retries, self._claim = attempt.number, None
        self._order = writer.Order(blocking=not self._is_async, fresh=not self._unstaged)
        arguments = self._call.arguments
        if self._unstaged:
            attempt.round("save")
            if attempt.root.index == 0:
                logger.warning("%s without staging or retries: %s", self._what, self._unstaged)
        else:
            # The manifest lists one folder, which has to hold the marker too.
            manifest = bool(arguments.get("verify_integrity"))
            self._claim = destination.Claim(
                self._path, self._order.jobs, attempt, always_stage=manifest
            )
            arguments["checkpoint_dir"] = _spelled_like(self._path, self._claim)
        state = calls.fresh_copy(self._state, _off_the_gpu if attempt.number else None)
        arguments["sharded_state_dict"] = state
        plans.forget_if_stale(self._strategy, state, attempt)
        with self._order.given(), self._staged(), _raced_check_retried():
            request = self._upstream(*self._call.args, **self._call.kwargs)
        if not self._is_async:
            self._commit(attempt)
        return request

    @contextmanager
    def _staged(self) -> Iterator[None]:
        """Surrounds upstream's own writing, and syncs what it wrote."""
        outer, _local.claim = getattr(_local, "claim", None), self._claim
        try:
            yield
        finally:
            _local.claim = outer
        if self._claim:
            self._claim.flush()

    def _finalize(self, finalizers: list[Callable[[], object]]) -> None:
        """The request's first finalizer, so that the caller's own run after the commit."""

        def index(attempt: Attempt) -> None:
            self._retries += attempt.number > 0
            with self._staged():
                for finalizer in finalizers:
                    finalizer()

        def finish(attempt: Attempt) -> None:
            if self._claim and self._claim.superseded:
                self._claim.give_up()
                attempt.round("superseded")
                self._claim.discard()
                if attempt.root.index == 0:
                    logger.info("%s: a later save has already replaced it", self._what)
                return
            writer.confirm(self._order.jobs, attempt)
            LockStep(self._what, retry=True, error=calls.error_class()).run(index)
            self._commit(attempt)

        began = time.monotonic()
        with calls.collector_paused():
            LockStep(
                self._what, rollback=self._undo, clean_up=self._tidy, error=calls.error_class()
            ).run(finish)
        self._pause += time.monotonic() - began
        self._report()

    def _commit(self, attempt: Attempt) -> None:
        if self._claim:
            size, rewrites = self._claim.commit(attempt)
        else:
            _, size, rewrites = destination.tally(self._order.jobs, attempt)
        self._retries += rewrites
        self._totals = size, attempt.root.transport

    def _undo(self) -> None:
        plans.forget(self._strategy)
        if self._claim:
            self._claim.give_up()
        for job in self._order.jobs:
            job.close()

    def _tidy(self) -> None:
        if self._claim:
            self._claim.discard()

    def _report(self) -> None:
        if self._totals:
            size, transport = self._totals
            total = time.monotonic() - self._began
            metrics.publish(
                metrics.SaveRecord(
                    str(self._path), size, self._pause, total, self._retries, transport
                )
            )


def _why_unstaged(path: Any, strategy: Any) -> str:
    backend = strategy[0] if isinstance(strategy, tuple) else getattr(strategy, "backend", None)
    if calls.is_remote(path):
        return "remote storage cannot rename"
    return "" if backend in (None, "torch_dist") else f"the {backend} format has its own writer"


def _spelled_like(path: Any, claim: destination.Claim) -> Any:
    return str(claim.stage.folder) if isinstance(path, str) else claim.stage.folder


def _off_the_gpu(sharded: Any) -> None:
    """Upstream makes a strided tensor contiguous where it lies, which a full GPU refuses."""
    data = sharded.data
    if isinstance(data, torch.Tensor) and data.is_cuda and not data.is_contiguous():
        sharded.data = buffers.to_host(data)


@contextmanager
def _raced_check_retried() -> Iterator[None]:
    """Someone wrote into the destination between our look and upstream's. A retry stages."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "CheckpointingException" and "is not empty" in str(error):
            raise Retryable from error
        raise

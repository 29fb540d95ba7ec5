"""Runs a call on all ranks so that they all succeed, all retry or all raise."""

import gc
import itertools
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import settings
from ..errors import CheckpointError
from ..log import logger, rank
from . import collectives, connect
from .attempt import Aborted, Attempt, current
from .channel import Channel, ChannelClosed
from .failures import FailureReport, original

T = TypeVar("T")

#: In place of a group, for a call that upstream lets a single rank make.
ALONE = object()


@dataclass
class LockStep:
    #: For messages, such as "saving '/a/b'".
    what: str
    #: None for the world.
    group: Any = None
    #: Smaller groups on which the call also makes collectives.
    subgroups: Iterable[Any] = ()
    retry: bool = False
    #: Puts this rank back as it was. Runs after every failed attempt.
    rollback: Callable[[], object] | None = None
    #: Runs once every rank has rolled back, unless contact is lost.
    clean_up: Callable[[], object] | None = None
    error: type[CheckpointError] = CheckpointError

    def run(self, body: Callable[[Attempt], T]) -> T:
        group = dist.group.WORLD if self.group is None else self.group
        for number in itertools.count():
            attempt = own = None
            try:
                attempt = Attempt(group, self._root(group), number)
                with ExitStack() as stack:
                    try:
                        return self._try(body, attempt, stack)
                    except (ChannelClosed, KeyboardInterrupt, SystemExit):
                        raise
                    except Aborted:
                        pass
                    except BaseException as error:  # torch's CheckpointException is no Exception.
                        attempt.fail(error)
                        own = error
                    own = attempt.error or own
                    report = attempt.propagate()
                    self._recover(attempt, report)
            except (ChannelClosed, KeyboardInterrupt, SystemExit) as error:
                self._leave(attempt, error, own)
            assert attempt is not None
            self._retry_or_raise(attempt, report, own)
        raise AssertionError("unreachable")

    @staticmethod
    def _root(group: Any) -> Channel:
        if group is ALONE or group is None:
            return connect.alone()
        outer = current()
        # Within another call, a closed channel must fail that call too, not be opened anew.
        return (outer.channels.get(group) if outer else None) or connect.channel_of(group)

    def _try(self, body: Callable[[Attempt], T], attempt: Attempt, stack: ExitStack) -> T:
        stack.enter_context(attempt.entered())
        stack.enter_context(collectives.redirected())
        if attempt.root.size > 1:
            stack.enter_context(attempt.root.monitor.watching())
        # Numbered, so that a subgroup cannot take this call for one that it has interrupted.
        call = attempt.round("subgroups", attempt.root.rounds) if self.subgroups else None
        for group in self.subgroups:
            if group not in attempt.channels and dist.get_rank(group) >= 0:
                attempt.channels[group] = connect.channel_of(group)
                stack.enter_context(attempt.channels[group].monitor.watching())
                attempt.round(f"subgroups of call {call}", channel=attempt.channels[group])
        result = body(attempt)
        attempt.round("done")
        return result

    def _recover(self, attempt: Attempt, report: FailureReport) -> None:
        self._run_quietly(self.rollback)
        if attempt.outer and report.depth < attempt.depth:
            # The rank that failed never entered this call, and joins no further round of it.
            attempt.outer.record(report, attempt.root)
            raise Aborted
        if self.clean_up:
            attempt.root.exchange("rolled back")
            self._run_quietly(self.clean_up)
            attempt.root.exchange("cleaned up")

    def _run_quietly(self, step: Callable[[], object] | None) -> None:
        """Peers wait for our next round, and the caller for the error that began all this."""
        try:
            if step:
                step()
        except Exception:
            logger.exception("rank %d: %s failed, and so did cleaning up", rank(), self.what)

    def _leave(
        self, attempt: Attempt | None, error: BaseException, own: BaseException | None
    ) -> None:
        """Hang up, so that no peer waits for this rank."""
        for channel in attempt.channels.values() if attempt else ():
            if channel.size > 1:
                channel.close(str(error) or type(error).__name__)
        self._run_quietly(self.rollback)
        if not isinstance(error, ChannelClosed):
            raise error
        if isinstance(own, CheckpointError):
            raise own from own.__cause__
        also = f"; this rank had failed with {original(own)!r}" if own else ""
        raise self.error(f"{self.what} failed: {error}{also}") from own and original(own)

    def _retry_or_raise(
        self, attempt: Attempt, report: FailureReport, own: BaseException | None
    ) -> None:
        if isinstance(own, CheckpointError):
            raise own  # A call within this one has said it all, on every rank.
        config, root = settings.current(), attempt.root
        culprits = tuple(dict.fromkeys(each.rank for each in report.failures))
        # Where only some ranks failed in a collective, the others' kernels are still waiting.
        curable = self.retry and report.transient and report.inside in (0, root.size)
        if not curable or attempt.number >= config.retries:
            tries = f" after {attempt.number + 1} attempts" if attempt.number else ""
            relayed = own is None or hasattr(own, "failures")
            cause = report.failures[0].rebuild() if relayed and culprits else own and original(own)
            raise self.error(f"{self.what} failed{tries}: {report}", culprits) from cause
        pause = config.pause(attempt.number)
        if root.index == 0 or root.rank in culprits:
            logger.warning(
                "rank %d: %s met a transient error (%s); freeing memory, retry %d of %d in %.1f s",
                root.rank, self.what, report, attempt.number + 1, config.retries, pause,
            )  # fmt: skip
        if own is not None:
            traceback.clear_frames(original(own).__traceback__)
            traceback.clear_frames(own.__traceback__)
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(pause)

"""Runs a call on all ranks so that they all succeed, all retry or all raise."""

import functools
import gc
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from .. import deadlines, log, settings
from ..errors import Combined, combine
from ..log import logger, rank
from ..undo import Finally, interruptible
from . import connect
from .attempt import Aborted, Attempt, current_attempt, redirected
from .calls import ALONE, Group, LeftBehind, Poll, Ticket, Turn, meet, resolved, shared_group, turn
from .channel import LAST, Channel, ChannelClosed
from .failures import FailureReport, interruption, original

T = TypeVar("T")


@dataclass
class LockStep:
    #: For messages, such as "saving '/a/b'".
    what: str
    #: None for the world.
    group: Group = None
    #: Smaller groups on which the call also makes collectives.
    subgroups: Iterable[dist.ProcessGroup] = ()
    retry: bool = False
    #: Puts this rank back as it was. Runs after every failed attempt.
    rollback: Callable[[], object] | None = None
    #: Lists steps to take once all ranks have rolled back, unless contact is lost. Each waits for
    #: the one before it on all ranks, and is given what that has returned on any of them.
    clean_ups: Callable[[], Sequence[Callable[[Any], object]]] | None = None
    #: Classes that every error of this call has, besides CheckpointError and stock's.
    errors: Sequence[type] = ()
    #: For the record of a retry.
    path: object = ""
    #: Seconds for the ranks to arrive, if less than they get for everything else.
    timeout: float | None = None
    #: The first rank returns only once all others know that the call has succeeded.
    leader_last: bool = False
    #: A save, a load or a poll. The ranks begin by proving that they are all in this one.
    ticket: Ticket | Poll | None = None
    #: The attempt that this rank may be leaving while its peers still wait in it.
    _unfinished: Attempt | None = field(default=None, init=False)

    @interruptible
    def run(self, body: Callable[[Attempt], T]) -> T:
        group = resolved(self.group)
        with ExitStack() as stack:
            if isinstance(self.ticket, Ticket):
                place = self.ticket.turn
                place.wait(self.what, self.errors, self.timeout)
            else:
                place = stack.enter_context(
                    turn(shared_group(self.group), self.what, self.errors, self.timeout)
                )
            with Finally(self._hang_up_if_unfinished):
                return self._run(ALONE if group is None else group, place, body)

    def _run(self, group: Group, place: Turn, body: Callable[[Attempt], T]) -> T:
        is_outermost = may_reconnect = current_attempt() is None
        number = 0
        while True:
            attempt, began, name = None, time.monotonic(), self._name
            try:
                place.awaits_peers = True
                attempt = self._unfinished = Attempt(group, self._root(group), number, self.retry)
                place.channel = attempt.root
                with ExitStack() as stack:
                    try:
                        return self._try(body, attempt, place, stack)
                    except Aborted:
                        pass
                    except BaseException as error:  # torch's CheckpointException is no Exception.
                        _fail(attempt, error)
                    if steering := interruption(attempt.error, attempt.root.rank):
                        raise steering
                    report = attempt.propagate()
                    self._recover(attempt, report)
            except Aborted:
                self._unfinished = None
                raise
            except LeftBehind as error:
                self._unfinished = None
                self._run_quietly(self.rollback)
                self._raise_lost_contact(error, None)
            except ChannelClosed as error:
                if is_outermost and error.reason.is_of_another_call(name):
                    if place.awaits_peers:
                        continue
                    # This rank may have missed that call, and joined it in place of its next.
                    if (
                        self.retry
                        and isinstance(self.ticket, Ticket)
                        and self.ticket.is_from_other_lines
                    ):
                        self._hang_up(error)
                        continue
                if attempt and may_reconnect and not (attempt.has_met or number):
                    may_reconnect = False
                    if connect.was_given_up_earlier(attempt.root, time.monotonic() - began):
                        continue
                self._hang_up(error)
                self._raise_lost_contact(error, attempt.error if attempt else None)
            except BaseException as error:
                self._hang_up(error)
                raise
            self._retry_or_raise(attempt, report)
            number += 1

    @property
    def _name(self) -> str:
        return f"{self.what} {self.ticket.name}" if self.ticket else self.what

    def _root(self, group: Any) -> Channel:
        if group is ALONE:
            return connect.alone()
        outer = current_attempt()
        # Within another call, a closed channel must fail that call too, not be opened anew.
        if outer and group in outer.channels:
            return outer.channels[group]
        awaited = self.ticket.note if self.ticket else ""
        root = connect.channel_of(group, self.timeout, self._name, awaited)
        deadlines.set_timeout(root.later_timeout or root.timeout)
        return root

    def _try(
        self, body: Callable[[Attempt], T], attempt: Attempt, place: Turn, stack: ExitStack
    ) -> T:
        root = attempt.root
        stack.enter_context(attempt.entered())
        stack.enter_context(redirected(attempt))
        stack.enter_context(root.monitor.watching(root.timeout))
        if self.ticket:
            meet(attempt, self.ticket)
        root.awaited, place.awaits_peers = "", False
        # Numbered, so that a subgroup cannot take this call for one that it has interrupted.
        call = attempt.round("subgroups", root.rounds) if self.subgroups else None
        for group in self.subgroups:
            if group not in attempt.channels and (side := connect.subgroup_of(root, group)):
                attempt.channels[group] = side
                stack.enter_context(side.monitor.watching(side.timeout))
                attempt.round(f"subgroups of call {call}", channel=side)
        result = body(attempt)
        attempt.round(LAST if self.leader_last else "done")
        self._settle()
        return result

    def _settle(self) -> None:
        """Note that all ranks have ended the call together."""
        self._unfinished = None
        if self.ticket:
            self.ticket.is_settled = True

    def _recover(self, attempt: Attempt, report: FailureReport) -> None:
        self._run_quietly(self.rollback)
        if attempt.outer and report.depth < attempt.depth:
            # The rank that failed never entered this call, and joins no further round of it.
            attempt.outer.record(report, attempt.root)
            raise Aborted
        if self.clean_ups:
            result, _ = attempt.root.exchange("rolled back")
            for step in self.clean_ups():
                own = self._run_quietly(functools.partial(step, result))
                result, _ = attempt.root.exchange("cleaned up", own)

    def _run_quietly(self, step: Callable[[], object] | None) -> object:
        """Take a step of cleaning up, and only log its error.

        Peers are waiting for our next round, and the caller for the error that began all this.
        """
        try:
            return step() if step else None
        except Exception as error:
            logger.warning(
                "rank %d: %s failed, and so did cleaning up: %r", rank(), self.what, error
            )
            return None

    def _hang_up_if_unfinished(self) -> None:
        """Hang up if an interrupt has arrived while this rank was handling something else."""
        if self._unfinished:
            self._hang_up(KeyboardInterrupt())

    def _hang_up(self, error: BaseException) -> None:
        if self._unfinished:
            self._unfinished.root.close(error)
        self._run_quietly(self.rollback)
        self._unfinished = None

    def _raise_lost_contact(self, error: BaseException, own: BaseException | None) -> NoReturn:
        if isinstance(own, Combined):
            raise own from own.__cause__
        cause = own and original(own)
        also = f"; this rank had failed with {cause!r}" if own else ""
        # What a collective raises on stock when a peer is gone.
        stock: list[Any] = [*filter(None, [cause]), dist.DistBackendError, *self.errors]
        raise combine(f"{self.what} failed: {error}{also}", (), stock) from cause

    def _retry_or_raise(self, attempt: Attempt, report: FailureReport) -> None:
        config, root, own = settings.current(), attempt.root, attempt.error
        if isinstance(own, Combined):
            self._settle()
            raise own  # A call within this one has said it all, on every rank.
        culprits = tuple(dict.fromkeys(each.rank for each in report.failures))
        # Where only some ranks failed in a collective, the others' kernels are still waiting.
        curable = attempt.retry and report.transient and report.inside in (0, root.size)
        if not curable or attempt.number >= config.retries:
            self._settle()
            tries = f" after {attempt.number + 1} attempts" if attempt.number else ""
            relayed = own is None or hasattr(own, "failures")
            cause = report.failures[0].rebuild() if relayed and culprits else own and original(own)
            seen: list[Any] = [original(own)] if own else []
            stock = [*seen, *report.as_on_stock(), *self.errors]
            raise combine(f"{self.what} failed{tries}: {report}", culprits, stock) from cause
        pause = config.pause(attempt.number)
        if root.index == 0 or root.rank in culprits:
            logger.warning(
                "rank %d: %s met a transient error (%s); freeing memory, retry %d of %d in %.1f s",
                root.rank, self.what, report, attempt.number + 1, config.retries, pause,
            )  # fmt: skip
        log.emit("retry", self.path, error=str(report), retry=attempt.number + 1)
        if own is not None:
            traceback.clear_frames(original(own).__traceback__)
            traceback.clear_frames(own.__traceback__)
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(pause)


def _fail(attempt: Attempt, error: BaseException) -> None:
    steering = interruption(error, attempt.root.rank)
    # Upstream may have swallowed the exception that made us hang up.
    if isinstance(steering, ChannelClosed):
        steering = interruption(attempt.error, attempt.root.rank) or steering
    if isinstance(steering, Aborted):
        return
    if steering:
        raise steering
    attempt.fail(error)
    attempt.error = attempt.error or error

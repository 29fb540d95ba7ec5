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
from ..log import logger
from . import collectives, connect
from .attempt import Aborted, Attempt, current
from .channel import Broken, Channel
from .failures import Trouble, original

T = TypeVar("T")

#: In place of a group, for a call that upstream lets a single rank make.
ALONE = object()


@dataclass
class Together:
    #: For messages, such as "saving '/a/b'".
    what: str
    #: None for the world.
    group: Any = None
    #: Smaller groups on which the call also makes collectives.
    subgroups: Iterable[Any] = ()
    retry: bool = False
    #: Puts this rank back as it was. Runs after every failed attempt.
    undo: Callable[[], object] | None = None
    #: Runs once every rank has undone, unless contact is lost.
    tidy: Callable[[], object] | None = None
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
                    except (Broken, KeyboardInterrupt, SystemExit):
                        raise
                    except Aborted:
                        pass
                    except BaseException as error:  # torch's CheckpointException is no Exception.
                        own = error
                        attempt.hear(Trouble.of(error, attempt.root.rank, attempt.depth))
                    trouble = attempt.spread()
                    self._clean_up(attempt, trouble)
            except (Broken, KeyboardInterrupt, SystemExit) as error:
                self._leave(attempt, error, own)
            assert attempt is not None
            self._retry_or_raise(attempt, trouble, own)
        raise AssertionError("unreachable")

    @staticmethod
    def _root(group: Any) -> Channel:
        if group is ALONE or group is None:
            return connect.alone()
        outer = current()
        # Within another call, a broken channel must fail that call too, not be opened anew.
        return (outer.channels.get(group) if outer else None) or connect.channel_of(group)

    def _try(self, body: Callable[[Attempt], T], attempt: Attempt, stack: ExitStack) -> T:
        stack.enter_context(attempt.entered())
        stack.enter_context(collectives.redirected())
        if attempt.root.size > 1:
            stack.enter_context(attempt.root.roll_call.watching())
        if self.subgroups:
            attempt.round("subgroups")
        for group in self.subgroups:
            if group not in attempt.channels and dist.get_rank(group) >= 0:
                attempt.channels[group] = connect.channel_of(group)
                stack.enter_context(attempt.channels[group].roll_call.watching())
        result = body(attempt)
        attempt.round("done")
        return result

    def _clean_up(self, attempt: Attempt, trouble: Trouble) -> None:
        if self.undo:
            self.undo()
        if attempt.outer and trouble.depth < attempt.depth:
            # The rank that failed never entered this call, and joins no further round of it.
            attempt.outer.hear(trouble, attempt.root)
            raise Aborted
        if self.tidy:
            attempt.root.exchange("undone")
            self.tidy()
            attempt.root.exchange("tidied")

    def _leave(
        self, attempt: Attempt | None, error: BaseException, own: BaseException | None
    ) -> None:
        """Hang up, so that no peer waits for this rank."""
        for channel in attempt.channels.values() if attempt else ():
            if channel.size > 1:
                channel.close(str(error) or type(error).__name__)
        if self.undo:
            self.undo()
        if not isinstance(error, Broken):
            raise error
        if isinstance(own, CheckpointError):
            raise own from own.__cause__
        also = f"; this rank had failed with {original(own)!r}" if own else ""
        raise self.error(f"{self.what} failed: {error}{also}") from own and original(own)

    def _retry_or_raise(
        self, attempt: Attempt, trouble: Trouble, own: BaseException | None
    ) -> None:
        if isinstance(own, CheckpointError):
            raise own  # A call within this one has said it all, on every rank.
        config, root = settings.current(), attempt.root
        culprits = tuple(dict.fromkeys(each.rank for each in trouble.failures))
        # Where only some ranks failed in a collective, the others' kernels are still waiting.
        curable = self.retry and trouble.transient and trouble.inside in (0, root.size)
        if not curable or attempt.number >= config.retries:
            tries = f" after {attempt.number + 1} attempts" if attempt.number else ""
            relayed = own is None or hasattr(own, "failures")
            cause = trouble.failures[0].rebuild() if relayed and culprits else own and original(own)
            raise self.error(f"{self.what} failed{tries}: {trouble}", culprits) from cause
        pause = config.pause(attempt.number)
        if root.index == 0 or root.rank in culprits:
            logger.warning(
                "rank %d: %s met a transient error (%s); freeing memory, retry %d of %d in %.1f s",
                root.rank, self.what, trouble, attempt.number + 1, config.retries, pause,
            )  # fmt: skip
        if own is not None:
            traceback.clear_frames(original(own).__traceback__)
            traceback.clear_frames(own.__traceback__)
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(pause)

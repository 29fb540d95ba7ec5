"""One attempt at a call that all ranks make together, and the rounds that it is made of.

Upstream's own collectives become rounds of the attempt too, so that each of them also carries any
failure. torch.distributed's functions are wrapped for that only while an attempt runs, and the
wrappers let other threads pass.
"""

import ctypes
import functools
import operator
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import wrapt

from ..deadlines import Pool
from ..log import logger
from ..undo import Finally, holding, overriding
from . import headroom
from .channel import Channel, Merge, Split, whichever
from .failures import FailureReport, InsideCollective

T = TypeVar("T")

_local = threading.local()


class Aborted(BaseException):
    """Makes this rank leave an attempt that has failed on some rank.

    It is no Exception, which upstream might swallow.
    """


def current_attempt() -> "Attempt | None":
    """Return the attempt that the calling thread is in."""
    return getattr(_local, "attempt", None)


class Attempt:
    def __init__(self, group: Any, root: Channel, number: int, retry: bool = False) -> None:
        self.root = root
        #: Whether another attempt may follow a transient error. All ranks change it together.
        self.retry = retry
        #: Upstream is known not to mind if a gather gives a rank its own object, and no copy.
        self.shares_objects = False
        #: 0 for the first try.
        self.number = number
        outer = current_attempt()
        #: The attempt that this one is a part of, if the same ranks are in both.
        self.outer = outer if outer is not None and outer.root is root else None
        self.depth: int = self.outer.depth + 1 if self.outer else 0
        #: Which save or load it is, once the ranks have agreed on that. Every round carries it.
        self.identity = ""
        #: The groups whose collectives are in lock-step. Those of any other pass untouched.
        self.channels: dict[Any, Channel] = {group: root}
        self.report: FailureReport | None = None
        #: This rank's own.
        self.error: BaseException | None = None
        self._received_on: Channel | None = None
        #: Whether any round of it has reached all ranks.
        self.has_met = False
        self._tried_on: set[Channel] = set()
        self._has_room: dict[tuple[Channel, str], bool] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        with overriding(_local, attempt=self):
            yield

    def channel(self, group: Any) -> Channel | None:
        return self.channels.get(dist.group.WORLD if group is None else group)

    def round(
        self,
        step: str,
        value: Any = None,
        merge: Merge = whichever,
        split: Split | None = None,
        channel: Channel | None = None,
    ) -> Any:
        """Make a round, which returns only if no rank has failed. With no value it is a barrier."""
        channel = channel or self.root
        if self.report is None:
            # A signal's handler starts its call wherever it finds this rank, and its peers.
            retry_on_step_mismatch = self.outer is not None and channel not in self._tried_on
            self._tried_on.add(channel)
            value, report = channel.exchange(
                step,
                value,
                merge,
                split,
                retry_on_step_mismatch=retry_on_step_mismatch,
                identity=self.identity,
            )
            self.has_met = True
            if self.outer:
                self.outer.has_met = True
            if report is None:
                return value
            self.record(report, channel)
        raise Aborted

    def fail(self, error: BaseException) -> None:
        """Note that this rank has failed.

        Its next round raises Aborted, even if `error` is swallowed.
        """
        if self.report is None:
            self.error = error
            self.record(FailureReport.of(error, self.root.rank, self.depth))

    def record(self, report: FailureReport, channel: Channel | None = None) -> None:
        """Keep the first failure report: from a round on `channel`, or this rank's own."""
        if self.report is None:
            self.report, self._received_on = report, channel

    def propagate(self) -> FailureReport:
        """Bring the report to each channel that has not had it. Returns what all ranks hold.

        Peers may be waiting on any of the channels, so all are answered at once.
        """
        assert self.report is not None
        # Each member of a subgroup relays its report, which must not be counted again.
        relayed = replace(self.report, transient=False) if self.report.inside else self.report
        outgoing = relayed if self._received_on else self.report
        untold = [each for each in set(self.channels.values()) if each is not self._received_on]
        sides = [each for each in untold if each is not self.root]
        verdict: FailureReport | None = self.report
        with Pool("propagate", len(sides)) as pool:
            for side in sides:
                pool.submit(functools.partial(side.exchange, "", report=outgoing))
            if self.root in untold:
                _, verdict = self.root.exchange("", report=outgoing)
            pool.results()
        assert verdict is not None
        return verdict

    def vote_for_device(self, step: str, channel: Channel, nbytes: int = 0) -> bool:
        """Vote on using NCCL for bulk data. It needs room on every rank, and no failed attempt."""
        if (channel, step) not in self._has_room:
            needed = nbytes + headroom.for_nccl(warm=step in channel.warm)
            short = [] if headroom.make_room(needed) else [channel.rank]
            short = self.round(f"room for {step}", short, _first_few, channel=channel)
            on_device = not channel.on_host or not (short or self.number)
            if not on_device and channel.index == 0:
                cause = f"rank {short[0]} has no room for NCCL" if short else "an attempt failed"
                logger.warning("rank %d: %s; %s goes over gloo", channel.rank, cause, step)
            self._has_room[channel, step] = on_device
        return self._has_room[channel, step]

    def on_device(self, step: str, channel: Channel, collective: Callable[[], T]) -> T:
        """Run a collective of the group itself, once every rank is known to be about to."""
        self.round(step, channel=channel)
        try:
            result = collective()
        except Exception as error:
            raise InsideCollective from error
        channel.warm.add(step)
        return result

    def all_gather(self, step: str, value: Any, channel: Channel | None = None) -> list[Any]:
        gathered: list[Any] = self.round(step, [value], operator.add, channel=channel)
        return gathered


def _first_few(first: list[int], second: list[int]) -> list[int]:
    return (first + second)[:4]


#: Up to this many elements, a tensor is a flag or a count rather than data.
_SMALL = 1024
_PIECE = 64 << 20

#: A process group, or None for the world.
_Group = dist.ProcessGroup | None
Round = Callable[..., Any]


class _Collective(NamedTuple):
    group: _Group
    #: None if only the group itself can do it.
    on_host: Callable[[Round, Channel], None] | None
    #: The tensors that it moves.
    tensors: tuple[torch.Tensor, ...] = ()
    async_op: bool = False


def to_bytes(tensor: torch.Tensor) -> bytes:
    host = tensor.detach().cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.numel() * host.element_size())


def _fill(tensor: torch.Tensor, data: bytes) -> None:
    if data:
        host = torch.frombuffer(bytearray(data), dtype=tensor.dtype)
        tensor.detach().copy_(host.view(tensor.shape))


def _index(channel: Channel, rank: int | None, group_rank: int | None) -> int:
    return channel.ranks.index(rank or 0) if group_rank is None else group_rank


def _gather(round_: Round, channel: Channel, own: bytes, root: int | None) -> list[bytes]:
    def split(parts: list[bytes], ranks: range) -> list[bytes] | None:
        return parts if root is None or root in ranks else None

    parts: list[bytes] = round_([own], operator.add, split)
    return parts


def _gather_objects(
    round_: Round, channel: Channel, own: object, root: int | None, out: list[object]
) -> None:
    attempt = current_attempt()
    is_copied = attempt is None or not attempt.shares_objects
    is_pickled = is_copied or (channel.size > 1 and root != channel.index)
    parts = _gather(round_, channel, pickle.dumps(own) if is_pickled else b"", root)
    if root in (None, channel.index):
        for index, part in enumerate(parts):
            out[index] = pickle.loads(part) if is_copied or index != channel.index else own


# Each of the next functions takes the arguments of its namesake in torch.distributed, and says how
# the host would do it.


def barrier(
    group: _Group = None, async_op: bool = False, device_ids: object = None, timeout: object = None
) -> _Collective:
    return _Collective(group, lambda round_, _: round_(), (), async_op)


def all_gather_object(
    object_list: list[object], obj: object, group: _Group = None, weights_only: bool = False
) -> _Collective:
    return _Collective(group, partial(_gather_objects, own=obj, root=None, out=object_list))


def gather_object(
    obj: object, object_gather_list: Any = None, dst: int | None = None, group: _Group = None,
    group_dst: int | None = None, weights_only: bool = False,
) -> _Collective:  # fmt: skip
    def on_host(round_: Round, channel: Channel) -> None:
        _gather_objects(round_, channel, obj, _index(channel, dst, group_dst), object_gather_list)

    return _Collective(group, on_host)


def broadcast_object_list(
    object_list: list[object], src: int | None = None, group: _Group = None, device: object = None,
    group_src: int | None = None, weights_only: bool = False,
) -> _Collective:  # fmt: skip
    def on_host(round_: Round, channel: Channel) -> None:
        if channel.index != _index(channel, src, group_src):
            object_list[:] = pickle.loads(round_())
        elif channel.size > 1:
            round_(pickle.dumps(list(object_list)))

    return _Collective(group, on_host)


def scatter_object_list(
    scatter_object_output_list: list[object], scatter_object_input_list: Any = None,
    src: int | None = None, group: _Group = None, group_src: int | None = None,
    weights_only: bool = False,
) -> _Collective:  # fmt: skip
    def split(parts: dict[int, bytes], ranks: range) -> dict[int, bytes]:
        return {index: parts[index] for index in ranks}

    def on_host(round_: Round, channel: Channel) -> None:
        own = channel.index
        if own != _index(channel, src, group_src):
            scatter_object_output_list[0] = pickle.loads(round_(split=split)[own])
            return
        given = enumerate(scatter_object_input_list)
        round_({i: b"" if i == own else pickle.dumps(each) for i, each in given}, split=split)
        scatter_object_output_list[0] = scatter_object_input_list[own]

    return _Collective(group, on_host)


def all_reduce(
    tensor: torch.Tensor,
    op: object = dist.ReduceOp.SUM,
    group: _Group = None,
    async_op: bool = False,
) -> _Collective:
    known: list[tuple[Any, Callable[[Any, Any], Any]]] = [
        (dist.ReduceOp.SUM, operator.add),
        (dist.ReduceOp.MAX, max),
        (dist.ReduceOp.MIN, min),
    ]
    combine = next((function for kind, function in known if op == kind), None)

    def on_host(round_: Round, _: Channel) -> None:
        assert combine is not None
        own = tensor.detach().cpu().flatten().tolist()
        values = round_(own, lambda first, second: list(map(combine, first, second)))
        _fill(tensor, to_bytes(torch.tensor(values, dtype=tensor.dtype, device="cpu")))

    possible = combine is not None and tensor.numel() <= _SMALL
    return _Collective(group, on_host if possible else None, (tensor,), async_op)


def broadcast(
    tensor: torch.Tensor, src: int | None = None, group: _Group = None, async_op: bool = False,
    group_src: int | None = None,
) -> _Collective:  # fmt: skip
    def on_host(round_: Round, channel: Channel) -> None:
        sending = channel.index == _index(channel, src, group_src)
        pieces = [tensor]
        if tensor.is_contiguous():
            pieces = tensor.detach().view(-1).split(_PIECE // tensor.element_size())
        for piece in pieces:
            if sending:
                round_(to_bytes(piece))
            else:
                _fill(piece, round_())

    return _Collective(group, on_host, (tensor,), async_op)


def all_gather(
    tensor_list: list[torch.Tensor],
    tensor: torch.Tensor,
    group: _Group = None,
    async_op: bool = False,
) -> _Collective:
    def on_host(round_: Round, channel: Channel) -> None:
        parts = _gather(round_, channel, to_bytes(tensor), None)
        for out, part in zip(tensor_list, parts, strict=True):
            _fill(out, part)

    return _Collective(group, on_host, tuple(tensor_list), async_op)


def gather(
    tensor: torch.Tensor, gather_list: Any = None, dst: int | None = None, group: _Group = None,
    async_op: bool = False, group_dst: int | None = None,
) -> _Collective:  # fmt: skip
    def on_host(round_: Round, channel: Channel) -> None:
        root = _index(channel, dst, group_dst)
        parts = _gather(round_, channel, to_bytes(tensor), root)
        if channel.index == root:
            for out, part in zip(gather_list, parts, strict=True):
                _fill(out, part)

    return _Collective(group, on_host, (tensor,), async_op)


_REDIRECTED: tuple[Callable[..., _Collective], ...] = (
    barrier, all_gather_object, gather_object, broadcast_object_list, scatter_object_list,
    all_reduce, broadcast, all_gather, gather,
)  # fmt: skip


class _Finished:
    """The handle of an async_op that the host has already done."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _goes_on_device(attempt: Attempt, channel: Channel, step: str, call: _Collective) -> bool:
    bulk = any(each.is_cuda and each.numel() > _SMALL for each in call.tensors)
    if channel.on_host and call.on_host and (channel.size == 1 or not bulk):
        return False
    return attempt.vote_for_device(step, channel) or call.on_host is None


def _on_the_group(
    call: _Collective,
    wrapped: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Any:
    """Run a collective on the group itself.

    A flag that upstream has made on the host is moved to the GPU for that, if the backend needs it
    there.
    """
    flag = args[0] if args else kwargs.get("tensor")
    if not (isinstance(flag, torch.Tensor) and flag.is_cpu and len(call.tensors) == 1):
        return wrapped(*args, **kwargs)
    backend = str(dist.get_backend(call.group))
    if "nccl" not in backend or "cpu" in backend:
        return wrapped(*args, **kwargs)
    moved = flag.cuda()
    work = wrapped(moved, *args[1:], **{k: v for k, v in kwargs.items() if k != "tensor"})
    if work is not None:
        work.wait()
    flag.copy_(moved)
    return work


def _describe(
    describe: Callable[..., _Collective], args: tuple[object, ...], kwargs: dict[str, object]
) -> _Collective:
    """Say how the host would do a call. With an argument that we do not know, it cannot."""
    known = describe.__code__.co_varnames[: describe.__code__.co_argcount]
    call = describe(*args[: len(known)], **{k: v for k, v in kwargs.items() if k in known})
    others = [*args[len(known) :], *(value for name, value in kwargs.items() if name not in known)]
    return call if all(each is None for each in others) else call._replace(on_host=None)


def _redirect(
    describe: Callable[..., _Collective],
    wrapped: Callable[..., Any],
    _: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Any:
    attempt = current_attempt()
    if attempt is None:
        return wrapped(*args, **kwargs)
    call, step = _describe(describe, args, kwargs), describe.__name__
    channel = attempt.channel(call.group)
    if channel is None:
        return _on_the_group(call, wrapped, args, kwargs)
    if _goes_on_device(attempt, channel, step, call):
        return attempt.on_device(step, channel, lambda: _on_the_group(call, wrapped, args, kwargs))
    assert call.on_host is not None
    call.on_host(partial(attempt.round, step, channel=channel), channel)
    return _Finished() if call.async_op else None


_lock = threading.RLock()  # A signal's handler may save.
#: The attempts that need the wrappers in place.
_users: set[Attempt] = set()


class _Redirection(wrapt.FunctionWrapper):  # type: ignore[misc]
    """Our wrapper around one of torch.distributed's functions."""


def _set_use(attempt: Attempt, is_used: bool) -> None:
    with holding(_lock):
        if is_used:
            _users.add(attempt)
        else:
            _users.discard(attempt)
        for describe in _REDIRECTED:
            function = getattr(dist, describe.__name__)
            is_ours = type(function) is _Redirection
            if _users and not is_ours:
                wrapper = _Redirection(function, partial(_redirect, describe))
                setattr(dist, describe.__name__, wrapper)
            # Under another tool's wrapper ours has to stay, and passes every call through.
            elif is_ours and not _users:
                setattr(dist, describe.__name__, function.__wrapped__)


@contextmanager
def redirected(attempt: Attempt) -> Iterator[None]:
    with Finally(partial(_set_use, attempt, False)):
        _set_use(attempt, True)
        yield


@contextmanager
def restored(attempt: Attempt) -> Iterator[None]:
    """Put torch's functions back within an attempt: torch.compile knows them by identity."""
    with Finally(partial(_set_use, attempt, True)):
        _set_use(attempt, False)
        yield

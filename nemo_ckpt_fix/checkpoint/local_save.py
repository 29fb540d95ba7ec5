"""Saves a local checkpoint: a torch.save file for each rank, on its own disk and perhaps others'.

all ranks   "save"       every rank has arrived, and learns the id and any NaN for the seal
all ranks   upstream's   replicates the state, and copies it to the host
all ranks   "writing"    polled while threads write, seal and sync the files
all ranks   "written"    if any has failed, all delete theirs; the older checkpoint stays
all ranks   upstream's   deletes the older checkpoint
"""

import copy
import dataclasses
import functools
import io
import operator
import pickle
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, NamedTuple, TypeVar

import torch

from .. import deadlines, log
from ..deadlines import Progress
from ..distributed.attempt import Attempt, current
from ..distributed.calls import NumberedCall
from ..distributed.failures import os_error_behind
from ..distributed.lockstep import LockStep
from ..errors import Unknown
from ..format import seal
from ..format.records import crc32
from ..format.seal import Lineage, Seal, SealedFile
from ..log import recording_failure
from ..runs.history import HISTORY
from ..storage.paths import StoragePath, locate, with_retries
from ..transfer import buffers
from ..transfer.job import Job, Written
from ..undo import Finally, collector_paused, interruptible
from . import nan
from .writing import all_ended, give_up_if_unsettled, resume_async_save

T = TypeVar("T")
#: Has upstream write one state under one name.
WriteFile = Callable[[Any, Any], None]

#: Spans are checked in parallel. Of this size, the seal of a terabyte fits into a zip's comment.
_SPAN = 512 << 20


class LocalSave:
    def __init__(
        self,
        call: NumberedCall,
        folder: StoragePath,
        undo: Callable[[], object],
        error: Sequence[type],
        subgroups: Sequence[Any],
    ) -> None:
        """`undo` deletes this rank's files of this save."""
        self._folder, self._undo, self._error, self._subgroups = folder, undo, error, subgroups
        self._call = call
        self._job = Job(folder, 0)
        self._began, self._pause = time.monotonic(), 0.0
        self._bytes: int | None = None
        self._id = ""

    def run(self, job_id: str, state: object, upstream: Callable[[], T]) -> T:
        """`upstream` calls write_now(), or else snapshot(), and later finalize()."""

        def body(attempt: Attempt) -> T:
            buffers.wait_for_gpus()
            # Nothing of this one save: as on stock, saving a state again gives the same bytes.
            (shared_id, self._id), found = attempt.round(
                "save",
                ((job_id, uuid.uuid4().hex), nan.find(state)),
                lambda a, b: (min(a[0], b[0]), a[1].join(b[1])),
            )
            lineage = Lineage(shared_id, 0, {}, nan_at=HISTORY.nan_at)
            self._seal = Seal(shared_id, 0.0, attempt.root.size, lineage, {}, {}, found.proved)
            attempt.identity = f"save {self._id}"
            request = upstream()
            if self._bytes is None:
                self._job.save_id = self._id
                self._call.log.note_planned(self._id)
            return request

        with Finally(lambda: give_up_if_unsettled(self._call, self._job)):
            return self._in_lock_step(body, self._subgroups, self._call)

    def write_now(self, write: WriteFile, states: dict[Any, Any]) -> None:
        attempt = current()
        assert attempt is not None
        self._plan(write, states, states).start()
        self._confirm(attempt)

    def snapshot(self, write: WriteFile, states: dict[Any, Any], live: Collection[int]) -> Job:
        """Make a job of states whose tensors are copies, but for those at the `live` addresses."""
        snapshots = {
            name: _Snapshot(state, (each for each in state.tensors if each.data_ptr() not in live))
            for name, state in states.items()
        }
        return self._plan(write, states, snapshots)

    def _plan(self, write: WriteFile, states: dict[Any, Any], to_write: dict[Any, Any]) -> Job:
        buffers.wait_for_gpus()  # Upstream has only started its copies to the host.
        job = self._job
        job.size = sum(each.nbytes for state in states.values() for each in state.tensors)
        job.function = functools.partial(
            _write_files, self._folder, write, to_write, self._seal, job.progress
        )
        return job

    def finalize(self, finalizers: Iterable[Callable[[], object]]) -> None:
        def body(attempt: Attempt) -> None:
            resume_async_save(attempt, self._call, self._id)
            self._confirm(attempt)
            for finalizer in finalizers:
                finalizer()

        self._in_lock_step(body)

    def _confirm(self, attempt: Attempt) -> None:
        all_ended(self._job, attempt, blocking=True)
        if attempt.round("failed", self._job.failed, max):
            self._job.finish()
            self._undo()
        size = sum(file.size for file in self._job.result().files or ())
        self._bytes = attempt.round("written", size, operator.add)

    @interruptible
    @collector_paused()
    def _in_lock_step(
        self,
        body: Callable[[Attempt], T],
        subgroups: Sequence[Any] = (),
        call: NumberedCall | None = None,
    ) -> T:
        began, path = time.monotonic(), str(self._folder)
        step = LockStep(
            f"saving {path!r}", subgroups=subgroups, error=self._error, path=path, call=call
        )
        with log.within_save(lambda: self._id), recording_failure("save_failed", path):
            result, transport = step.run(lambda attempt: (body(attempt), attempt.root.transport))
        self._pause += time.monotonic() - began
        if self._bytes is not None:
            total = time.monotonic() - self._began
            record = log.SaveRecord(path, self._bytes, self._pause, total, 0, transport, self._id)
            log.publish(record, self._seal.nan)
        return result


class _Writing(NamedTuple):
    seal: Seal
    progress: Progress
    files: list[SealedFile]


_writing: ContextVar[_Writing | None] = ContextVar("writing", default=None)


def _write_files(
    folder: StoragePath, write: WriteFile, states: dict[Any, Any], sealed: Seal, progress: Progress
) -> Written:
    writing = _Writing(sealed, progress, [])

    def write_one(name: object) -> None:
        state = states[name].restore() if isinstance(states[name], _Snapshot) else states[name]
        token = _writing.set(writing)
        try:
            with_retries(lambda: write(state, name), folder)
        finally:
            _writing.reset(token)
            progress.note()

    deadlines.run_all("write", [functools.partial(write_one, name) for name in states], len(states))
    folder.sync()
    return Written(writing.files, [])


@contextmanager
def sealing(stream: IO[bytes], final_name: Callable[[str], str]) -> Iterator[Any]:
    """Yield a stream for torch.save, after which the file is sealed and synced."""
    if (writing := _writing.get()) is None:
        yield stream
        return
    file = locate(stream.name)
    try:
        yield (sealed := _SealingStream(stream, writing.progress))
    except RuntimeError as error:
        raise os_error_behind(error) or error from None
    written = sealed.end(final_name(file.name), writing.seal)
    stream.flush()
    file.sync()
    writing.files.append(written)


class _Snapshot:
    """An object as it is now. The `private` tensors need no copy: nobody else will change them."""

    def __init__(self, value: object, private: Iterable[torch.Tensor]) -> None:
        pickler = _Pickler(stream := io.BytesIO(), private)
        pickler.dump(value)
        self._pickled, self._tensors = stream.getvalue(), pickler.tensors

    def restore(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.tensors = self._tensors
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Keeps copies of the tensors apart from the rest."""

    def __init__(self, stream: IO[bytes], private: Iterable[torch.Tensor]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._copies: dict[int, Any] = {id(tensor): tensor for tensor in private}
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, each: object) -> int | None:
        if not isinstance(each, torch.Tensor):
            return None
        self.tensors.append(copy.deepcopy(each if each.is_leaf else each.detach(), self._copies))
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]


class _SealingStream(io.RawIOBase):
    """Passes a zip on to a file, and puts a seal into its comment."""

    def __init__(self, stream: IO[bytes], progress: Progress) -> None:
        self._stream, self._progress = stream, progress
        self._lengths, self._crcs = [0], [0]
        #: The last two bytes of a zip are its comment's length.
        self._held = b""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._progress.note(len(view))
        if len(view) >= 2:
            self._pass(memoryview(self._held))
            self._pass(view[:-2])
            self._held = bytes(view[-2:])
        else:
            self._pass(memoryview((joined := self._held + bytes(view))[:-2]))
            self._held = joined[-2:]
        return len(view)

    def _pass(self, view: memoryview) -> None:
        while view:
            if self._lengths[-1] == _SPAN:
                self._lengths.append(0)
                self._crcs.append(0)
            part = view[: _SPAN - self._lengths[-1]]
            self._stream.write(part)
            self._lengths[-1] += len(part)
            self._crcs[-1] = crc32(part, self._crcs[-1])
            view = view[len(part) :]

    def end(self, name: str, sealed: Seal) -> SealedFile:
        file, ending = SealedFile.of(name, self._lengths, self._crcs), self._held
        if ending == b"\0\0":
            with suppress(Unknown):
                ending = seal.as_comment(dataclasses.replace(sealed, data_files={name: file}))
        self._stream.write(ending)
        self._progress.note(file.size)
        return file

"""Writes a local checkpoint: a torch.save file for each rank, on its own disk and perhaps others'.

Upstream replicates the state, copies it to the host and names the files. A job of ours calls its
writer on threads, and puts a seal into each file's zip comment.
"""

import copy
import dataclasses
import functools
import io
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import torch

from .. import deadlines
from ..deadlines import Progress
from ..distributed.attempt import Attempt
from ..distributed.failures import os_error_behind
from ..errors import Unknown
from ..format import seal
from ..format.records import crc32
from ..format.seal import Lineage, Seal, SealedFile
from ..runs.history import HISTORY
from ..storage.paths import StoragePath, locate, with_retries
from ..transfer import buffers
from ..transfer.job import Job, Written
from . import nan

#: By upstream's name for its file, each state that this rank has to write.
States = dict[object, Any]
#: Has upstream write one state under one name, through that sealer.
WriteFile = Callable[[object, object, "Sealer"], None]
#: Spans are checked in parallel. Of this size, the seal of a terabyte fits into a zip's comment.
_SPAN = 512 << 20


def agree_on_seal(job_id: str, own_search: nan.Search, attempt: Attempt) -> Seal:
    """Return what the seals of all ranks' files have in common. This is a collective."""
    shared_id, search = attempt.round(
        "seal", (job_id, own_search), lambda a, b: (min(a[0], b[0]), a[1].join(b[1]))
    )
    # It says nothing of this one save: as on stock, saving a state again gives the same bytes.
    lineage = Lineage(shared_id, 0, {}, nan_at=HISTORY.nan_at)
    return Seal(shared_id, 0.0, attempt.root.size, lineage, {}, {}, search.proved)


def make_job(
    folder: StoragePath, write: WriteFile, states: States, common_seal: Seal,
    live: Collection[int] | None = None,
) -> Job:  # fmt: skip
    """Make the job that writes these states.

    For an async save, `live` has the addresses of the tensors that training goes on to change. The
    job then has a snapshot of those, and of all that is no tensor.
    """
    job = Job(folder, sum(each.nbytes for state in states.values() for each in state.tensors))
    if live is not None:
        states = {
            name: _Snapshot(state, (each for each in state.tensors if each.data_ptr() not in live))
            for name, state in states.items()
        }
    buffers.wait_for_gpus()  # Upstream has only started its copies to the host.
    sealer = Sealer(common_seal, job.progress, [])
    job.function = functools.partial(_write_files, folder, write, states, sealer)
    return job


def _write_files(
    folder: StoragePath, write: WriteFile, states: States, sealer: "Sealer"
) -> Written:
    def write_one(name: object) -> None:
        state = states[name].restore() if isinstance(states[name], _Snapshot) else states[name]
        try:
            with_retries(lambda: write(state, name, sealer), folder)
        finally:
            sealer.progress.note()

    deadlines.run_all("write", [functools.partial(write_one, name) for name in states], len(states))
    folder.sync()
    return Written(sealer.files, [])


class Sealer(NamedTuple):
    """Seals and syncs the files of one job."""

    common_seal: Seal
    progress: Progress
    #: Those that it has finished.
    files: list[SealedFile]

    @contextmanager
    def sealing(self, stream: IO[bytes], final_name: str) -> Iterator[Any]:
        """Yield a stream for torch.save, after which the file is sealed and synced."""
        try:
            yield (sealed := _SealingStream(stream, self.progress))
        except RuntimeError as error:
            raise os_error_behind(error) or error from None
        written = sealed.end(final_name, self.common_seal)
        stream.flush()
        locate(stream.name).sync()
        self.files.append(written)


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

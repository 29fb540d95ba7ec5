"""From megatron-core 0.20 a sync save uses torch's own writer. A WriteJob takes its place."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch.futures import Future

from ...checkpoint import transaction
from ...distributed.attempt import Aborted, current
from ...distributed.channel import ChannelClosed
from ...distributed.failures import original
from ...patching import gates
from . import calls, third_party
from . import writer as async_writer
from .third_party_job import CopyingPlanner

_STRATEGIES = "megatron.core.dist_checkpointing.strategies.torch"
_NVRX_WRITER = "nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async"


def gate(module: ModuleType) -> None:
    gates.need_parameters(module.TorchDistSaveShardedStrategy.save, "checkpoint_dir")
    if hasattr(module, "_get_filesystem_writer"):
        gates.need_parameters(module._get_filesystem_writer, "checkpoint_dir")
        gates.need_parameters(module.FileSystemWriter.write_data, "plan planner")


def get_filesystem_writer(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    writer = wrapped(*args, **kwargs)
    folder = gates.bind(wrapped, args, kwargs).arguments["checkpoint_dir"]
    theirs = writer.write_data if third_party.writes_its_own_way(writer) else None
    writer.write_data = functools.partial(_write_data, folder, writer, theirs)
    return writer


def _write_data(folder: Any, writer: Any, theirs: Any, *args: Any, **kwargs: Any) -> Future[Any]:
    done: Future[Any] = Future()
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    try:
        if theirs is None:
            job, indexes = async_writer.plan_job(folder, writer, plan, planner)
            async_writer.write(job)
            done.set_result(async_writer.results(job, indexes))
        else:
            args, kwargs = gates.substitute(args, kwargs, planner, CopyingPlanner(planner))
            write = functools.partial(theirs, *args, **kwargs)
            done.set_result(_write_their_way(folder, writer, plan, write))
    except (Aborted, ChannelClosed):
        raise
    except BaseException as error:
        # torch pickles whatever is raised here, which loses the cause and our markings.
        if attempt := current():
            attempt.fail(error)
        raise original(error) from None
    return done


def _write_their_way(folder: Any, writer: Any, plan: Any, write: Callable[[], Any]) -> list[Any]:
    results: list[Any] = []
    errors: list[BaseException] = []
    create_stream = writer.fs.create_stream

    @contextmanager
    def noting_errors(*args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            with create_stream(*args, **kwargs) as stream:
                yield stream
        except Exception as error:
            errors.append(error)
            raise

    def write_all() -> list[Any]:
        errors.clear()
        results[:] = write().wait()
        if errors:  # torch loses those of all its threads but the caller's.
            raise errors[0]
        return results

    writer.fs.create_stream = noting_errors
    job = async_writer.plan_third_party_job(folder, plan, write_all)
    async_writer.write(job)
    job.result()
    return results


def strategy_save(wrapped: Any, strategy: Any, args: Any, kwargs: Any) -> Any:
    """Go by way of nvrx where it is there, as earlier releases went by way of their async save.

    torch's save caches no plan, logs for each tensor, and sends the whole index to every rank.
    """
    module = sys.modules[_STRATEGIES]
    if (
        hasattr(module, "_get_filesystem_writer")
        and getattr(module, "HAVE_NVRX", False)
        and transaction.current()
        and len(args) + len(kwargs) == 2  # async_save may not know a third.
        and strategy.separation_hint is None  # Stock refuses it.
        and gates.is_defined_in(wrapped, module)  # Or another tool's wrapper would be skipped.
        and not third_party.writer_changes(module.FileSystemWriter)
        and async_writer.has_taken_over(_NVRX_WRITER)
    ):
        async_save = vars(module.TorchDistSaveShardedStrategy)["async_save"]  # Not a subclass's.
        return async_save.__get__(strategy, type(strategy))(*args, **kwargs).execute_sync()
    return wrapped(*args, **kwargs)

"""FileSystemWriterAsync: upstream plans and indexes, and a job of ours writes."""

import dataclasses
import functools
import traceback
from types import ModuleType
from typing import Any

from ...checkpoint import writer as writers
from ...checkpoint.transaction import writing_to
from ...checkpoint.writing import write
from ...distributed.attempt import current
from ...distributed.failures import original
from ...errors import NotRetryable
from ...patching import gates
from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call
from ...transfer import buffers
from ...transfer.job import Job, Slot
from .. import catalog
from . import known, save, shutdown
from .known import folder_of, plan_and_planner
from .third_party import (
    CopyingPlanner,
    Multiprocessing,
    ThirdPartyJob,
    keeping_errors,
    without_processes,
)

#: These keep buffers for nvrx's worker, and the next save would write into them meanwhile.
_CACHING_OPTIONS = {"use_cached_data_structure", "use_cpu_shm_for_gpu_tensors"}


def _gate(module: ModuleType) -> None:
    writer = module.FileSystemWriterAsync
    gates.need_parameters(writer.prepare_write_data, "plan planner")
    gates.need(gates.words(writer.prepare_write_data), "resolve_data storage_data", writer.__name__)
    save._gate(module)


WRITER = Patch(_gate)
replaces("mp", WRITER, optional=True)(Multiprocessing)


@wraps("_get_write_results_queue", WRITER, optional=True)
@wraps("get_write_results_queue", WRITER, optional=True)
def results_queue(call: Call) -> Slot:
    """For a writer that is left to upstream, and for callers that warm the queue up."""
    return Slot()


@wraps("FileSystemWriterAsync.prepare_write_data", WRITER)
def prepare_write_data(call: Call) -> None:
    writer = call.instance
    plan, planner = plan_and_planner(call)
    transaction = writing_to(folder_of(writer))
    shutdown.register()
    job: Job
    if known.writes_its_own_way(writer):
        vars(writer).update(dict.fromkeys(vars(writer).keys() & _CACHING_OPTIONS, False))
        for kind in type(writer).__mro__:
            if "write_preloaded_data" in vars(kind):  # Whoever's it is by now.
                catalog.ENGINE.wrap(kind, "write_preloaded_data", keeping_errors)
        call = call.replacing(planner, CopyingPlanner(planner))
        with without_processes():
            call.run()
        job = ThirdPartyJob(transaction.destination if transaction else folder_of(writer), plan)
        if transaction:
            transaction.plan(job)
    else:
        known.warn_of_wrappers(writer, call.function)
        # With no items, upstream sets its attributes, but copies no tensor and starts no Manager.
        call = call.replacing(plan, dataclasses.replace(plan, items=[]))
        call.run()
        job = save.plan_job(transaction, writer, plan, planner)
        if not (transaction and transaction.awaits(job)):
            job.snapshot()
    writer._nemo_ckpt_fix_job = job


@wraps("FileSystemWriterAsync.get_save_function_and_args", WRITER)
def get_save_function_and_args(call: Call) -> object:
    writer = call.instance
    theirs = call.run()
    if (job := getattr(writer, "_nemo_ckpt_fix_job", None)) is None:
        return theirs
    # Later releases have a preload function in the middle. Our request needs none.
    function, *preload, arguments = theirs
    if isinstance(job, ThirdPartyJob) and job.write is None:
        arguments = list(arguments)
        if any(preload):
            arguments[1] = preload[0]()
        buffers.wait_for_gpus()  # Upstream has started its copies to the host.
        # 0.7 collects its results in a dict.
        results = getattr(writer, "results_queue", getattr(writer, "write_results", None))
        job.write = functools.partial(_write_their_way, function, arguments, results)
    return (write, None, [job]) if preload else (write, (job,))


def _write_their_way(function: Any, arguments: list[Any], results: Any) -> list[Any] | None:
    if function is None:  # This rank has nothing to write.
        return []
    function(*arguments)
    by_file = results.get_nowait() if isinstance(results, Slot) else results
    if isinstance(by_file, BaseException):
        raise by_file
    if not isinstance(by_file, dict):
        return None
    return [result for in_file in by_file.values() for result in in_file]


@wraps("FileSystemWriterAsync.retrieve_write_results", WRITER)
def retrieve_write_results(call: Call) -> object:
    writer = call.instance
    if (job := getattr(writer, "_nemo_ckpt_fix_job", None)) is None:
        return call.run()
    try:
        ours = writers.results(job)
    except NotRetryable as error:
        if current() is not None:
            raise
        # The form in which torch carries a rank's failure to the coordinator.
        return original(error), traceback.StackSummary()
    theirs = call.run()
    return theirs if isinstance(job, ThirdPartyJob) else ours

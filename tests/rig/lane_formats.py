"""How a lane of the soak saves and loads: through Megatron, or through torch alone."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rig import mcore, plain


def _state(step):
    """Loadable on any number of ranks."""
    rank, world = dist.get_rank(), dist.get_world_size()
    found = {"step": step, "rng": mcore.dc.mapping.ShardedObject("rng", step, (1,), (0,), rank)}
    for name in "abc":
        values = torch.full((1200 // world, 8), float(step))
        found[name] = mcore.ShardedTensor.from_rank_offsets(name, values, (0, rank, world))
    if rank == world - 1:
        # Only this rank's structure changes, and a stale plan would swap the halves or drop one.
        halves = list(enumerate((torch.arange(8.0) + step).chunk(2)))
        parts = [[(0, torch.arange(8.0) + step)], halves, halves[::-1]][abs(step) // 3 % 3]
        found["d"] = [
            mcore.ShardedTensor.from_rank_offsets("d", part, (0, index, len(parts)))
            for index, part in parts
        ]
    return found


def _schedule(request):
    queue = mcore.new_queue()

    def finish():
        try:
            queue.maybe_finalize_async_calls(True)
        finally:
            queue.async_calls.clear()  # Or nvrx would finalize them whenever it is collected.

    queue.schedule_async_request(request)
    return finish


class Megatron:
    modes, marker = mcore.MODES, "metadata.json"

    def __init__(self, variant=0):
        strategy = mcore.strategy(**{"cached_metadata": True} if mcore.CACHES_PLANS else {})
        parallel = mcore.fully_parallel.FullyParallelSaveStrategyWrapper
        self._strategy = [None, strategy, parallel(strategy, None, True), None][variant % 4]
        if mcore.MSC and variant % 4 == 3:
            mcore.MSC.enable()

    def save(self, step, path, mode):
        mcore.save(_state(step), path, mode, sharded_strategy=self._strategy)

    def begin(self, step, path):
        """Start an async save. Returns a function that waits for its end."""
        return _schedule(mcore.request(_state(step), path, sharded_strategy=self._strategy))

    def is_complete(self, path):
        return mcore.dc.check_is_distributed_checkpoint(str(path))

    def loaded_step(self, path):
        loaded = mcore.dc.load(_state(0), str(path))
        steps = {loaded["step"], loaded["rng"]}.union(*(loaded[k].unique().tolist() for k in "abc"))
        steps.update((loaded["d"][0] - torch.arange(8.0)).tolist())
        return loaded["step"] if len(steps) == 1 else "mixed"


class Plain:
    modes, marker = plain.MODES, ".metadata"

    def __init__(self, variant=0):
        plain.mesh()

    def save(self, step, path, mode):
        plain.save(plain.state(step), path, mode)

    def begin(self, step, path):
        if plain.HAS_NVRX and step % 2:
            return _schedule(plain.request(plain.state(step), path))
        return dcp.async_save(plain.state(step), checkpoint_id=path).result

    def is_complete(self, path):
        return (path / self.marker).exists()

    def loaded_step(self, path):
        return plain.loaded_step(path)


def found_in(form, path):
    if not form.is_complete(path):
        return None
    try:
        return form.loaded_step(path)
    except BaseException as error:
        return "replaced" if "was replaced while" in str(error) else "complete but unreadable"

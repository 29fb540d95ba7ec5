"""Makes the writers of sharded safetensors, torch's and Automodel's, a part of a save of ours."""

import functools
import sys
from typing import Any

from torch.distributed.checkpoint import SavePlan

from ...checkpoint.save import Save
from ...checkpoint.shard_save import Sealer
from ...distributed.attempt import Attempt
from ...patching.wrappers import Call, wrap
from ...undo import collector_running, overriding
from .known import plan_and_planner


def write_within(own: Save, writer: Any, call: Call, attempt: Attempt) -> object:
    """Run torch's save, and seal the files that its writer writes."""

    def write_data(writing: Call) -> object:
        sealer = Sealer(own, _file_names(writer, plan_and_planner(writing)[0]), attempt)
        create_stream = functools.partial(sealer.create_stream, writer.fs.create_stream)
        with overriding(writer.fs, create_stream=create_stream), collector_running():
            written = writing.run()
            written.wait()  # Newer releases of torch put the cause of a failure into the future.
        own.note_written(sealer.finish())
        return written

    with overriding(writer, write_data=wrap(writer.write_data, write_data)):
        return call.run()


def _file_names(writer: Any, plan: SavePlan) -> list[str]:
    """Ask a writer's own functions which files it is about to write for a plan."""
    if not plan.items:
        return []
    numbers = plan.storage_data.get("fqn_to_index_mapping")
    name = sys.modules[type(writer).__module__]._gen_file_name
    highest, shard = max(numbers.values()) if numbers else 1, plan.storage_data["shard_index"]
    return [
        name(each, highest, shard) for each in writer._split_by_storage_plan(numbers, plan.items)
    ]

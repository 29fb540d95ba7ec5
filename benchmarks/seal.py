"""Times what the seal adds: patched saves and loads with it and without, in turns."""

import json
import os
import statistics
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import measure
from loads import dc, on_ranks, sum_each
from measure import scratch, sharded, timed

from nemo_ckpt_fix.format import records
from nemo_ckpt_fix.format.seal import Seal
from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.storage.verify import check_sizes


@contextmanager
def without_a_seal():
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Seal, "encode", lambda *_: b""))
        stack.enter_context(mock.patch.object(records, "record_crc", lambda *_: 0))
        yield


def contend(shape, options, rank):
    values, times = measure.tensors(shape, options["scale"]), {}
    sums = sum_each(values)
    # The first turn plans and pins. The order alternates, so that neither always comes second.
    for turn in range(2 * options["repeats"] + 1):
        for name in ("sealed", "unsealed")[:: -1 if turn % 2 else 1]:
            with scratch(options["tmpfs"]) as folder:
                with without_a_seal() if name == "unsealed" else ExitStack():
                    save = timed(partial(dc.save, sharded(values, shape), folder))
                for value in values.values():
                    value.zero_()
                state = sharded(values, shape)
                load = timed(lambda state=state: (dc.load(state, folder), measure.synchronize()))
                assert sums.equal(sum_each(values))
                assert bool(check_sizes(locate(folder))[0].seal) == (name == "sealed")
                index = os.path.getsize(f"{folder}/.metadata")
            if turn:
                times.setdefault(name, []).append((save, load, index))
    sealed, unsealed = (
        [statistics.median(column) for column in zip(*times[name], strict=True)]
        for name in ("sealed", "unsealed")
    )
    return {
        "save_s": sealed[0],
        "save_ratio": sealed[0] / unsealed[0],
        "load_s": sealed[1],
        "load_ratio": sealed[1] / unsealed[1],
        "index_ratio": sealed[2] / unsealed[2],
        "bytes_a_record": (sealed[2] - unsealed[2]) / len(values),
    }


if __name__ == "__main__":
    for shape in measure.SHAPES:
        found = on_ranks(contend, shape, json.loads(sys.argv[1]))
        print("RESULT", json.dumps({shape: found}), flush=True)

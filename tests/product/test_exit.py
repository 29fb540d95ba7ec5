from rig import ROOT, inherited_path, mcore, output, python

SCRIPT = """
import torch.distributed as dist
from rig import faults, mcore
from nemo_ckpt_fix.testing import shims

shims.without_gpu()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mcore.save(mcore.state(1), {path!r})
stuck, queue = faults.Hold({path!r}), mcore.new_queue()
queue.schedule_async_request(mcore.request(mcore.state(2), {path!r}))
faults.wait_for(lambda: stuck.held.value)
"""


def test_exit_while_storage_is_stuck(tmp_path):
    path = [*inherited_path(), ROOT / "tests"]
    done = python(
        SCRIPT.format(path=str(tmp_path)), *path, NEMO_CKPT_FIX_TIMEOUT="1", GLOO_SOCKET_IFNAME="lo"
    )
    output(done)
    assert "exiting with a save in flight" in done.stderr
    assert "it never happened" not in done.stderr
    assert mcore.reload(tmp_path, world=1) == 1

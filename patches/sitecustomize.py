"""Put this directory first on PYTHONPATH to load nemo_ckpt_fix wherever it has something to patch.

Every Python process of a cluster may run this file. So it is short, imports nothing that Python
has not loaded already, and keeps to the syntax of any Python 3. The wheel's .pth file runs it too.
"""

import _frozen_importlib as bootstrap
import os
import sys
from _frozen_importlib_external import PathFinder

#: Importing any module that a fix patches begins with one of these.
TRIGGERS = """
    nemo_ckpt_fix
    torch.distributed.checkpoint
    torch.distributed.distributed_c10d
    apex.contrib.optimizers.distributed_fused_adam
    megatron.bridge.training
    megatron.core.dist_checkpointing
    megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor
    megatron.post_training.checkpointing
    megatron.training
    nemo.core.connectors.save_restore_connector
    nemo.lightning
    nemo.utils.exp_manager
    nemo_automodel.components.checkpoint
    nemo_automodel.recipes.base_recipe
    nemo_rl.utils.checkpoint
    nvidia_resiliency_ext.checkpointing
    torchtitan.components.checkpointer
    transformers.trainer
    transformers.trainer_utils
    verl.utils.checkpoint.checkpoint_manager
""".split()  # noqa: SIM905


class NemoCkptFixFinder:
    """Waits on sys.meta_path for one of those imports, and hands it to autoload.py."""

    def __init__(self) -> None:
        self.autoload = type(sys)("nemo_ckpt_fix_autoload")

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in TRIGGERS:
            return None
        # By its path, since importing it would load the package. A clone is not on sys.path.
        for parent in [os.path.dirname(os.path.dirname(os.path.realpath(__file__))), *sys.path]:
            file = os.path.join(parent, "nemo_ckpt_fix", "autoload.py")
            if not hasattr(self.autoload, "find_spec") and os.path.isfile(file):
                with open(file, "rb") as source:
                    self.autoload.__file__ = file
                    exec(compile(source.read(), file, "exec"), vars(self.autoload))
                vars(self.autoload).update(find_spec=self.autoload.Autoloader().find_spec)
        return self.autoload.find_spec(name, path) if hasattr(self.autoload, "find_spec") else None


def run_the_sitecustomize_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    position = sys.path.index(here) if here in sys.path else -1
    spec = PathFinder.find_spec("sitecustomize", sys.path[position + 1 :])
    if position < 0 or spec is None or spec.loader is None:
        return
    # Meanwhile, so that one that chains in its turn does not find this one again.
    del sys.path[position]
    try:
        sys.modules["sitecustomize"] = module = bootstrap.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.path.insert(position, here)


if not any(type(finder).__name__ == "NemoCkptFixFinder" for finder in sys.meta_path):
    sys.meta_path.insert(0, NemoCkptFixFinder())  # type: ignore[arg-type]
if __name__ == "sitecustomize":
    run_the_sitecustomize_that_this_hides()

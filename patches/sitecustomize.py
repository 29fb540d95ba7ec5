"""Put this directory first on PYTHONPATH to load nemo_ckpt_fix into every Python process."""

import os
import runpy

_root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
runpy.run_path(os.path.join(_root, "nemo_ckpt_fix", "autoload.py"))["from_sitecustomize"](__file__)

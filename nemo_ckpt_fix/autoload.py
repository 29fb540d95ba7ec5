"""Loads the package at interpreter start-up, for patches/sitecustomize.py and the .pth file.

They run this file by path, because the package may be neither on sys.path nor importable yet.
An exception here would be printed and forgotten, and the job would run unpatched, so anything
that has to stop the job exits.
"""

import importlib.machinery
import importlib.util
import os
import site
import sys

_PACKAGE = "nemo_ckpt_fix"


def _is_on(setting: str) -> bool:
    # Any other value counts as on: the package then reads it properly and rejects nonsense.
    text = os.environ.get(f"NEMO_CKPT_FIX_{setting}", "").strip().strip("'\"").strip().lower()
    return text not in ("", "0", "false", "no", "off")


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _load() -> None:
    if _PACKAGE in sys.modules:
        return
    try:
        # The checkout's root stays off sys.path: its tests/ would shadow the user's.
        parent = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        _run(importlib.machinery.PathFinder.find_spec(_PACKAGE, [parent]))
    except Exception as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
        fatal = _is_on("STRICT") or not isinstance(error, ImportError)
        outcome = "stopping" if fatal else "running WITHOUT the fixes"
        print(f"[nemo_ckpt_fix] cannot load, {outcome}: {error}", file=sys.stderr, flush=True)
        if fatal:
            os._exit(1)


def from_pth() -> None:
    if not _is_on("AUTOLOAD"):
        return
    # While a .pth runs, the later site directories, where wrapt may be, are not on the path yet.
    borrowed = [d for d in site.getsitepackages([sys.prefix, sys.base_prefix]) if d not in sys.path]
    sys.path += borrowed
    _load()
    for directory in borrowed:
        sys.path.remove(directory)


def from_sitecustomize(shim: str) -> None:
    """Load the package, then run the sitecustomize that `shim` hides."""
    _load()
    here = os.path.realpath(os.path.dirname(shim))
    positions = {i: entry for i, entry in enumerate(sys.path) if os.path.realpath(entry) == here}
    later = [e for e in sys.path[min(positions, default=0) :] if e not in positions.values()]
    # Hidden meanwhile, so that a sitecustomize that chains in its turn does not find us again.
    sys.path[:] = [entry for entry in sys.path if entry not in positions.values()]
    try:
        _run(importlib.machinery.PathFinder.find_spec("sitecustomize", later))
    finally:
        for position, entry in positions.items():
            sys.path.insert(position, entry)

"""Loads the package at the first import of a module that it patches, for patches/sitecustomize.py.

That runs this file by its path, on any Python 3, so it keeps to the old syntax. An exception here
would only fail one import, which callers catch, so anything that has to stop the job exits.
"""

import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder
from _thread import get_ident
from types import ModuleType

TYPE_CHECKING = False  # Importing `typing` for it would take longer than all the rest.
if TYPE_CHECKING:
    from importlib.abc import Loader

_PACKAGE = "nemo_ckpt_fix"
#: All of torch imports it, and only an opt-in fix patches it.
_ONLY_IF_ENABLED = "torch.distributed.distributed_c10d"
_OLDEST_PYTHON = (3, 10)


def _is_on(setting: str) -> bool:
    # Any other value counts as on: the package then reads it properly and rejects nonsense.
    variable = "NEMO_CKPT_FIX_" + setting
    texts = [text for name, text in os.environ.items() if name.upper().strip() == variable]
    words = {text.strip().strip("'\"").strip().lower() for text in texts}
    return bool(words - {"", "0", "false", "no", "off"})


class Autoloader:
    """Stands between the import system and the modules that we patch, until we are loaded."""

    def __init__(self) -> None:
        #: The threads that are asking the other finders, some of which ask all finders in turn.
        self._asking = set()  # type: set[int]
        self._has_failed = False

    def find_spec(self, name: str, path: "list[str] | None") -> "ModuleSpec | None":
        """Find the package itself, or make another module's import load it first."""
        if name == _PACKAGE:
            # The clone's root stays off sys.path: its tests/ would shadow the user's.
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(__file__))])
        if _PACKAGE in sys.modules or self._has_failed or get_ident() in self._asking:
            return None
        if name == _ONLY_IF_ENABLED and not _is_on("ENABLE"):
            return None
        # Not yet: the caller may only be asking whether it is there, and holds the import lock.
        spec = self.ask_the_other_finders(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(self, spec.loader, path)  # type: ignore[assignment]
        return spec

    def ask_the_other_finders(self, name: str, path: "list[str] | None") -> "ModuleSpec | None":
        self._asking.add(get_ident())
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            return next(filter(None, (each.find_spec(name, path) for each in finders)), None)
        finally:
            self._asking.discard(get_ident())

    def load_the_package(self) -> None:
        try:
            if sys.version_info < _OLDEST_PYTHON:
                raise ImportError("it needs Python 3.10 or later")
            __import__(_PACKAGE)
        except Exception as error:
            self._has_failed = True
            is_fatal = _is_on("STRICT") or not isinstance(error, ImportError)
            outcome = "stopping" if is_fatal else "running WITHOUT the fixes"
            print("[nemo_ckpt_fix] cannot load,", outcome + ":", error, file=sys.stderr, flush=True)
            if is_fatal:
                os._exit(1)


class _Loader:
    """Stands in for a module's loader until its import really begins."""

    def __init__(self, autoloader: Autoloader, loader: "Loader", path: "list[str] | None") -> None:
        self._autoloader, self._loader, self._path = autoloader, loader, path

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> "ModuleType | None":
        self._autoloader.load_the_package()
        # Found again, so that the hooks which the package has just registered see this import.
        found = self._autoloader.ask_the_other_finders(spec.name, self._path)
        self._loader = spec.loader = found.loader if found and found.loader else self._loader
        return self._loader.create_module(spec)

"""NeMo's .nemo files, which it writes in place and loads from a temporary directory."""

import glob
import os
import tempfile
from types import ModuleType
from typing import Any

from ...checkpoint import load
from ...patching import gates
from ...storage.local import LocalPath

#: Or a draft that a kill has left would pass for a model.
_SUFFIX = ".unfinished"


def gate(module: ModuleType) -> None:
    connector = module.SaveRestoreConnector
    gates.need_parameters(connector._make_nemo_file_from_folder, "filename source_dir")
    gates.need_parameters(connector._unpack_nemo_file, "path2file out_folder")


def make_nemo_file(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Write it beside the old one, which stays until the new one is whole."""
    given = gates.bind(wrapped, args, kwargs).arguments
    path = str(given["filename"])
    if "://" in path:  # An upload appears whole by itself.
        return wrapped(*args, **kwargs)
    folder, name = os.path.split(os.path.realpath(path))
    for draft in glob.glob(f"{glob.escape(folder)}/.{'[0-9a-f]' * 8}.{glob.escape(name)}{_SUFFIX}"):
        LocalPath(draft).delete()
    return LocalPath(path).replace(lambda draft: wrapped(**given | {"filename": draft}), _SUFFIX)


def unpack_nemo_file(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    folder = str(given["out_folder"])
    if os.path.dirname(folder) == tempfile.gettempdir():
        load.unpacked[folder] = str(given["path2file"])
    return wrapped(*args, **kwargs)

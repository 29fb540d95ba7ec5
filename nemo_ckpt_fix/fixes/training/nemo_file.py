"""Makes a .nemo file appear whole, and names it in the messages of a load from within it."""

import glob
import os
import tempfile

from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...storage.local import LocalPath
from ..dcp import load

#: The suffix of the temporary file, so that one which a kill has left does not match *.nemo.
_SUFFIX = ".unfinished"


CONNECTOR = Patch()


@wraps(
    "SaveRestoreConnector._make_nemo_file_from_folder", CONNECTOR, parameters="filename source_dir"
)
def make_nemo_file(call: Call) -> object:
    """Write a .nemo file beside the old one, which stays until the new one is whole."""
    given = call.arguments
    path = str(given["filename"])
    if "://" in path:  # An upload appears whole by itself.
        return call.run()
    folder, name = os.path.split(os.path.realpath(path))
    for draft in glob.glob(f"{glob.escape(folder)}/.{'[0-9a-f]' * 8}.{glob.escape(name)}{_SUFFIX}"):
        LocalPath(draft).delete()
    LocalPath(path).replace(lambda draft: call.replacing(given["filename"], draft).run(), _SUFFIX)
    return None


@wraps("SaveRestoreConnector._unpack_nemo_file", CONNECTOR, parameters="path2file out_folder")
def unpack_nemo_file(call: Call) -> object:
    given = call.arguments
    folder = str(given["out_folder"])
    if os.path.dirname(folder) == tempfile.gettempdir():
        load.unpacked[folder] = str(given["path2file"])
    return call.run()

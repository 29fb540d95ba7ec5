"""One small interface over a directory or a bucket, the commit, and checks. Imports no torch."""

from pathlib import Path

from .local import LocalPath
from .paths import StoragePath


def locate(path: object, *, through_client: bool = False) -> StoragePath:
    """Find the storage behind a path. multi-storage-client can map any path to a bucket."""
    if isinstance(path, StoragePath):
        return path
    if through_client:
        from .bucket import BucketPath

        if found := BucketPath.of(str(path)):
            return found
    return LocalPath(str(Path(str(path).removeprefix("file://") if through_client else str(path))))

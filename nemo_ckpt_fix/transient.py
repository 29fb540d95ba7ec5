"""Which storage errors pass by themselves, as they do on Lustre and NFS."""

import errno

#: A full disk, a quota, a size limit and a refused permission are not among them.
_PASSING = frozenset(
    {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ESHUTDOWN}
)


def is_passing_io_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING

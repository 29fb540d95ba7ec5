"""Which errors are worth another attempt: by type and errno, and by words only for CUDA's."""

import re
from collections.abc import Iterator

from ..errors import NotRetryable, Retryable, is_transient_io_error

_ALLOCATION = re.compile(
    r"Failed to (CUDA|HIP) (calloc|malloc|host alloc)|(Cuda|HIP) failure:? (\d+ )?'out of memory'"
    r"|(CUDA|HIP) (error: )?out of memory|unhandled cuda error",
    re.IGNORECASE,
)
#: The context is lost, or the communicator is. These often come inside an "unhandled cuda error".
#: Whole phrases, because the advice that follows any CUDA error mentions assertions too.
_FATAL = re.compile(
    r"illegal (memory access|instruction)|misaligned address|device-side assert triggered"
    r"|uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out"
    r"|watchdog caught|collective operation timeout",
    re.IGNORECASE,
)
#: Quoted or not. An unquoted one may hold spaces, so it runs to the line's last slash.
_PATH = re.compile(r"""'[^'\n]*/[^'\n]*'|"[^"\n]*/[^"\n]*"|/(.*/)?\S*""")
_MAX_TEXT = 20_000


def chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            # Not __context__: whatever a caller is handling when it saves would be found there.
            pending += [link.__cause__] if link.__cause__ else []
            held = getattr(link, "failures", None)
            pending += [each[0] for each in held.values()] if isinstance(held, dict) else []


def is_transient(error: BaseException) -> bool:
    links = list(chain(error))
    # torch raises all of CUDA's and NCCL's errors as RuntimeError, with no code in most releases.
    words = "\n".join(
        _PATH.sub("", str(link)[:_MAX_TEXT])
        for link in links
        if isinstance(link, RuntimeError) and not hasattr(link, "failures")
    )
    if any(isinstance(link, NotRetryable) for link in links) or _FATAL.search(words):
        return False
    return _ALLOCATION.search(words) is not None or any(
        isinstance(link, Retryable)
        or is_transient_io_error(link)
        or type(link).__name__ == "OutOfMemoryError"
        for link in links
    )

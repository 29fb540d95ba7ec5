"""The text files that frameworks write beside a checkpoint. Each check raises Damage or Unknown."""

import json
import re
from typing import Any

from ..errors import Damage, Unknown

MAX_BYTES = 64 << 20

#: How both frameworks begin theirs.
_DUMP = b"_target_: megatron."
_BY_BRIDGE = re.compile(rb"^_target_: megatron\.bridge\.", re.MULTILINE)
_SECTION = re.compile(rb"^\w+(?=:)", re.MULTILINE)
#: Bridge sorts its sections, and reads none that comes after this one.
_LAST_NEEDED = b"train"
_WHOLE_LINE = re.compile(
    rb"""\s*(-|(- )?[\w.-]+:|(- |[\w.-]+: +)+([^'"\[{ ].*|(['"]).*\5|[\[{].*[\]}]))?\s*(#.*)?"""
)


def json_object(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except RecursionError:
        fields = None
    except ValueError as error:
        raise Damage(f"cannot be read ({error})") from None
    if not isinstance(fields, dict):
        raise Unknown("it holds no JSON object")
    return fields


def is_by_bridge(run_config: bytes) -> bool:
    return _BY_BRIDGE.search(run_config) is not None


def check_run_config(data: bytes, *, by_bridge: bool) -> None:
    """Check that a run config has not been cut short. People edit it, so it has no checksum."""
    if not _DUMP.startswith(data[: len(_DUMP)].rstrip(b"\0")):  # Of a kind that we do not know.
        return
    if b"\0" in data:
        raise Damage("is zeroed")
    ends_in_a_line = not _WHOLE_LINE.fullmatch(data.rpartition(b"\n")[2][-4096:])
    # By where it ends, not by what it lacks: a later release may have other sections.
    ends_early = max(_SECTION.findall(data), default=b"") < _LAST_NEEDED
    if ends_in_a_line or (ends_early and (by_bridge or is_by_bridge(data))):
        raise Damage("is cut short")

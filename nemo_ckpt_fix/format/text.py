"""The text files that frameworks write beside a checkpoint. Each check raises Damage or Unknown."""

import json
import re
from typing import Any

from ..errors import Damage, Unknown

_BY_BRIDGE = re.compile(rb"^_target_: megatron\.bridge\.", re.MULTILINE)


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

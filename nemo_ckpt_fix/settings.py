"""Reads the NEMO_CKPT_FIX_* variables, once, into a frozen object."""

import difflib
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from .errors import SettingsError

PREFIX = "NEMO_CKPT_FIX_"
MIB = 1 << 20


def _switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("use 1 or 0 (also true/false, yes/no, on/off)")


def _names(text: str) -> tuple[str, ...]:
    return tuple(sorted(set(text.lower().replace("-", "_").replace(",", " ").split())))


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _number(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < 1e9:
            noun = "a whole number" if kind is int else "a number of seconds"
            raise ValueError(f"use {noun}, {least} or more, with no unit")
        return value

    return parse


def _setting(default: object, parse: Callable[[str], object], *, local: bool = False) -> Any:
    """Declare a setting. A `local` one steers no collective, so that ranks may differ in it."""
    return field(default=default, metadata={"parse": parse, "local": local})


@dataclass(frozen=True)
class Settings:
    """One field per variable; docs/settings.md describes them. None means automatic."""

    disable: tuple[str, ...] = _setting((), _names)
    enable: tuple[str, ...] = _setting((), _names, local=True)
    strict: bool = _setting(False, _switch, local=True)
    autoload: bool = _setting(False, _switch, local=True)
    overwrite: bool = _setting(True, _switch)
    salvage: bool = _setting(False, _switch, local=True)
    timeout: float | None = _setting(None, _number(float, 0.1))
    retries: int = _setting(3, _number(int, 0))
    backoff: float = _setting(0.5, _number(float, 0))
    sigterm: float = _setting(0.0, _number(float, 0))
    events: str = _setting("", _path, local=True)
    headroom_mb: int = _setting(2048, _number(int, 0), local=True)
    gather_mb: int = _setting(64, _number(int, 1))
    threads: int | None = _setting(None, _number(int, 1), local=True)
    files: int | None = _setting(None, _number(int, 1), local=True)
    staging_mb: int = _setting(256, _number(int, 16), local=True)
    gpu_snapshot_mb: int = _setting(0, _number(int, 0), local=True)
    keep_mb: int | None = _setting(None, _number(int, 0), local=True)

    def pause(self, retry: int) -> float:
        """Return how many seconds to wait before that retry, counted from 0."""
        return min(self.backoff * 2.0 ** min(retry, 16), 30.0)

    def listed(self) -> list[tuple[str, object, bool]]:
        """List each variable, its value, and whether ranks may differ in it."""
        return [
            (PREFIX + each.name.upper(), getattr(self, each.name), each.metadata["local"])
            for each in fields(self)
        ]


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def read(environment: Mapping[str, str]) -> Settings:
    known = {each.name.upper(): each for each in fields(Settings)}
    values = {}
    unknown = []
    # Reversed so that, of two spellings of one name, the upper-case one is read last and wins.
    for variable in sorted(environment, reverse=True):
        if not variable.upper().startswith(PREFIX):
            continue
        name = variable.upper().removeprefix(PREFIX).strip()
        # docker's --env-file keeps quotes and carriage returns.
        text = environment[variable].strip().strip("'\"").strip()
        if name not in known:
            unknown.append(f"{variable} is not a setting.{suggestion(name, known)}")
        elif text:
            try:
                values[known[name].name] = known[name].metadata["parse"](text)
            except ValueError as error:
                raise SettingsError(f"{variable}={environment[variable]!r}: {error}") from None
    result = Settings(**values)
    if unknown and result.strict:
        raise SettingsError(" ".join(unknown))
    for message in unknown:
        logging.getLogger(__package__).warning("%s It is ignored.", message)
    return result


_current = Settings()


def reload() -> None:
    global _current
    _current = read(os.environ)


def current() -> Settings:
    return _current

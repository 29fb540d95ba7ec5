"""Tells a garbled name from one that a later release has brought."""

from collections.abc import Collection


def check_name(name: str, known: Collection[str]) -> None:
    if name in known:
        return
    for each in known:
        if len(each) == len(name) and sum(a != b for a, b in zip(each, name, strict=True)) == 1:
            raise ValueError(f"it says {name!r} for {each!r}")

"""Turns results.json into tables and a chart: python benchmarks/report.py RESULTS.json"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SHAPES = ("large", "many", "stacked")
COLUMNS = {
    "tmpfs_s": "Sync, tmpfs (s)", "disk_s": "Sync, disk (s)", "first_s": "First save (s)",
    "sync_host_mib": "Sync memory (MiB)", "pause_s": "Async pause (s)",
    "lost_s": "Training lost (s)", "async_host_mib": "Async memory (MiB)",
    "step_s": "Step between saves (s)", "tmpfs_load_s": "Load, tmpfs (s)",
}  # fmt: skip
LABELS = {
    "patched": "patched {}", "gpu snapshot": "patched {}, GPU snapshot",
    "stock": "stock {}", "stock wide": "stock {}, as many writers",
    "nvrx": "stock {} with nvrx", "dcp": "torch.distributed.checkpoint",
    "patched dcp": "patched torch.distributed.checkpoint",
    "limit": "limit: raw writes, bare copy", "tenfold": "patched {}, ten times the size",
}  # fmt: skip


def _table(header, rows):
    def cell(value):
        if isinstance(value, float):
            digits = 0 if abs(value) >= 50 else 2 if value >= 0.2 else 3
            return f"{value:,.{digits}f}"
        return "" if value is None else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def _contenders(results, shape):
    return {
        label.format(release): results[release][name][shape]
        for name, label in LABELS.items()
        for release in ("0.16", "0.21")
        if shape in results.get(release, {}).get(name, {})
    }


def _title(results, shape):
    first = next(iter(_contenders(results, shape).values()))
    return f"{shape} ({first['tensors']:,} tensors, {first['bytes'] / 1e9:.1f} GB)"


def _saves(results, shape):
    found = _contenders(results, shape)
    rows = [[label, *map(figures.get, COLUMNS)] for label, figures in found.items()]

    def best(prefix, column):
        plain = [
            found.get(f"{prefix} {release}", {}) for release in ("0.16", "0.21", "0.21 with nvrx")
        ]
        return min((each[column] for each in plain if column in each), default=None)

    def ratio(column):
        # Stock's memory is partly in its child processes, which are not seen.
        stock, patched = best("stock", column), best("patched", column)
        return f"**{stock / patched:.1f}x**" if stock and patched and "mib" not in column else None

    rows.append(["**best stock / best patched**", *map(ratio, COLUMNS)])
    return _table([_title(results, shape), *COLUMNS.values()], rows)


def _loads(shape, found):
    columns = {
        "load_s": "From memory (s)", "planning_s": "Of that, not reading (s)",
        "load_host_mib": "Host memory (MiB)",
        "four_save_s": "Four ranks save (s)", "four_load_s": "Four ranks load (s)",
    }  # fmt: skip
    rows = [[name, *map(figures.get, columns)] for name, figures in found.items()]
    stock, patched = found["stock"], found["patched"]
    ratios = [
        f"**{stock[c] / patched[c]:.1f}x**" if c in stock and c[-2:] == "_s" else None
        for c in columns
    ]
    title = f"Loads: {shape} ({stock['tensors']:,} tensors, {stock['bytes'] / 1e9:.1f} GB)"
    return _table([title, *columns.values()], [*rows, ["**stock / patched**", *ratios]])


def _pretrain(found):
    header = ["Seconds that a save adds", "GB", "Step", "Stock: first", "later", "Patched: first"]
    header += ["later", "of that: the bare copy", "upstream's code", "our code", "slowed steps"]
    header += ["Later over the copy", "Share of a minute", "Complete after: stock", "patched"]
    rows = []
    for name, sides in found.items():
        stock, ours = sides.get("stock", {}), sides["patched"]
        rows.append([
            name, ours["bytes"] / 1e9, ours["step_s"], stock.get("first_s"), stock.get("later_s"),
            ours["first_s"], ours["later_s"],
            ours["copy_s"], ours["upstream_s"], ours["ours_s"], ours["slowed_s"],
            ours["later_s"] / ours["copy_s"], f"{ours['later_s'] / 60:.2%}",
            stock.get("complete_s"), ours["complete_s"],
        ])  # fmt: skip
    return _table(header, rows)


def _profile(results):
    phases = ("upstream", "prepare", "snapshot", "write", "commit")
    rows = [
        [f"{label}, {shape}, {what}", *(figures[f"{what}_{phase}_s"] for phase in phases)]
        for shape in SHAPES
        for label, figures in _contenders(results, shape).items()
        for what in ("tmpfs", "disk", "pause")
        if label.startswith("patched") and "pause_s" in figures and f"{what}_s" in figures
    ]
    return [_table(["Seconds spent in", *phases], rows)] if rows else []


def tables(results):
    parts = [_pretrain(results["pretrain"])] if "pretrain" in results else []
    parts += [_saves(results, shape) for shape in SHAPES if _contenders(results, shape)]
    parts += _profile(results)
    parts += [_loads(*each) for each in results.get("loads", {}).items()]
    if cold := results.get("cold"):
        parts.append(_table(["From a cold disk", *cold], [["Seconds", *cold.values()]]))
    optimizer = dict(results.get("optimizer", {}))
    if guard := optimizer.pop("guard", None):
        parts.append(_table(["all_reduce (us)", "With nccl_guard (us)"], [list(guard.values())]))
    if optimizer:
        header = ["state_dict()", "Stock (s)", "Patched (s)", "Ratio", "Ratio, first call"]
        header += ["Extra GPU MiB: stock", "patched", "Extra host MiB: stock", "patched"]
        rows = [
            [name, each["stock_s"], each["patched_s"]]
            + [f"{each[f'stock{n}_s'] / each[f'patched{n}_s']:.1f}x" for n in ("", "_first")]
            + [
                round(each[f"{who}_{where}_mib"])
                for where in ("gpu", "host")
                for who in ("stock", "patched")
            ]
            for name, each in optimizer.items()
        ]
        parts.append(_table(header, rows))
    for part, title in (
        ("plain", "torch's own calls"),
        ("checks", "On two ranks"),
        ("seal", "With the seal"),
        ("nan", "Look for NaN"),
        ("gluster", "Seconds on GlusterFS"),
        ("rounds", "Busiest rank"),
        ("startup", "Instructions of `python -c pass`"),
    ):
        if found := results.get(part):
            keys = sorted(next(iter(found.values())))
            rows = [[name, *map(each.get, keys)] for name, each in found.items()]
            parts.append(_table([title, *(key.replace("_", " ") for key in keys)], rows))
    return "\n\n".join(parts) + "\n"


def _bars(axis, found, column, title):
    speeds = {
        k: v["bytes"] / v[column] / 1e9 for k, v in found.items() if {"bytes", column} <= set(v)
    }
    speeds = {k: v for k, v in speeds.items() if not k.startswith("ten") and ", ten " not in k}
    colours = [
        {"pat": "#1f6feb", "lim": "#d0d7de", "raw": "#d0d7de"}.get(k[:3], "#8c959f") for k in speeds
    ]
    labels = [label.removesuffix(", bare copy") for label in speeds]
    axis.bar_label(axis.barh(labels, speeds.values(), color=colours), fmt="%.1f", padding=3)
    axis.set_title(title, fontsize=10)
    axis.margins(x=0.14)
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)


def chart(results, path):
    figure, (saves, loads) = plt.subplots(2, 2, figsize=(11, 5.5), layout="constrained")
    for save, load, shape in zip(saves, loads, SHAPES, strict=False):
        title = _title(results, shape)
        _bars(save, _contenders(results, shape), "tmpfs_s", f"Sync save, GB/s\n{title}")
        _bars(load, results.get("loads", {}).get(shape, {}), "load_s", f"Load, GB/s\n{title}")
    figure.savefig(path, dpi=100)


def write(results, out):
    print(tables(results))
    (out / "results.md").write_text(tables(results))
    if _contenders(results, SHAPES[0]):
        chart(results, out / "chart.png")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)

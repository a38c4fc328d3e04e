"""A benchmark's results as a table and a plot."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdcp.errors import UserError

COLUMNS = {
    "system": "system",
    "streams": "streams",
    "first_token_s": "first token (s)",
    "prefill_tokens_per_s": "prefill (tokens/s)",
    "decode_tokens_per_s": "decoding (tokens/s a stream)",
    "tokens_per_s": "overall (tokens/s)",
    "acceptance": "acceptance",
    "tokens_per_pass": "tokens a pass",
}
_PLOTTED = ("decode_tokens_per_s", "tokens_per_s", "first_token_s")


def prepare_folder(folder: Path) -> None:
    """Make sure before measuring that a report can be written, so that no long run is lost."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("The plot needs matplotlib. Run `pip install '.[plot]'`.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error


def write_report(folder: Path, results: Sequence[dict[str, Any]]) -> None:
    rows = [list(COLUMNS.values()), ["---"] * len(COLUMNS)]
    rows += [[_cell(result[key]) for key in COLUMNS] for result in results]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (folder / "bench.md").write_text(table, encoding="utf-8")
    (folder / "bench.json").write_text(json.dumps(results, indent=2), encoding="utf-8")
    _plot(folder / "bench.svg", results)


def _cell(value: object) -> str:
    return "" if value is None else str(value).replace("|", r"\|")


def _plot(file: Path, results: Sequence[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    systems = list(dict.fromkeys(result["system"] for result in results))
    labels = [
        f"{r['system']}, {r['streams']} stream{'s' * (r['streams'] > 1)}".replace("$", r"\$")
        for r in results
    ]
    colours = [f"C{systems.index(result['system'])}" for result in results]
    figure = Figure(figsize=(11, 1 + 0.35 * len(results)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(_PLOTTED), sharey=True), _PLOTTED, strict=True):
        bars = axes.barh(labels, [result[key] for result in results], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=COLUMNS[key], xticks=[], xmargin=0.2, ylim=(len(results) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file)

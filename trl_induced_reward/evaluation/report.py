"""A comparison's results as a Markdown table and as one self-contained page."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment

_LABELS = {
    "bleu2": "BLEU2",
    "bleu4": "BLEU4",
    "self_bleu4": "self-BLEU4",
    "ibleu4": "iBLEU4",
    "sacrebleu": "sacreBLEU",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "distinct1": "Distinct-1",
    "distinct2": "Distinct-2",
    "length": "Words",
    "empty": "Empty %",
    "copied": "Copied %",
    "looping": "Looping %",
}
_ONE_DECIMAL = ("length", "empty", "copied", "looping")
_WIDTH, _HEIGHT = 220, 110


def _table(results: dict[str, Any]) -> list[list[str]]:
    """The header, then a row for each method and decoding."""
    keys = list(results["rows"][0]["scores"])
    table = [["Method", "Decoding", *(_LABELS[key] for key in keys), "Gain (95% interval)", "Seconds"]]
    for row in results["rows"]:
        scores = [f"{row['scores'][key]:.{1 if key in _ONE_DECIMAL else 2}f}" for key in keys]
        gain = "{value:+.2f} ({low:+.2f} to {high:+.2f})".format(**row["gain"]) if "gain" in row else ""
        table.append(
            [row["name"], row["decoding"], *scores, gain, f"{row['seconds']:.0f}" if row.get("seconds") else ""]
        )
    return table


def markdown_table(results: dict[str, Any]) -> str:
    table = _table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in table)


def html_report(results: dict[str, Any]) -> str:
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    header, *cells = _table(results)
    decoding = results["rows"][1]["decoding"]
    return template.render(
        results=results,
        metric=_LABELS[results["metric"]],
        header=header,
        table=[(row, _verdict(entry)) for row, entry in zip(cells, results["rows"], strict=True)],
        charts=_charts(results["curves"]),
        shown=[row for row in results["rows"] if row["decoding"] == decoding],
        width=_WIDTH,
        height=_HEIGHT,
    )


def _verdict(row: dict[str, Any]) -> str:
    if "gain" not in row:
        return ""
    return "better" if row["gain"]["low"] > 0 else "worse" if row["gain"]["high"] < 0 else "within noise"


def _charts(curves: dict[str, list[list[float]]]) -> list[dict[str, Any]]:
    """A small chart for each method, all on the same axes."""
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return []
    last, low, high = max(s for s, _ in points) or 1, min(v for _, v in points), max(v for _, v in points)
    return [
        {
            "name": name,
            "points": [(_WIDTH * s / last, _HEIGHT * (high - v) / (high - low or 1), s, v) for s, v in curve],
            "axes": (f"{low:.1f}", f"{high:.1f}", last),
        }
        for name, curve in curves.items()
        if curve
    ]

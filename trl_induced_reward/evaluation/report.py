"""Formats the results of runs as text for the terminal, and as one self-contained HTML page."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment

from ..text.messages import printable

Results = dict[str, Any]  # as in results.json
Curve = list[list[float]]  # steps and values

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
    "different": "Different %",
    "cut": "Cut %",
}
_ONE_DECIMAL = ("length", "empty", "copied", "looping", "different", "cut")
_LOG_TITLES = {
    "reward": "Reward of the samples",
    "kl": "KL from the initial policy, per token",
    "kl/teacher": "KL from the teacher, per token",
    "completions/mean_length": "Tokens in a sample",
    "eval_reward": "Validation reward, greedy",
}
_PHRASES = {"better": "beats", "worse": "is worse than", "within noise": "added nothing measurable to"}
_VARIETY_KEPT = 0.75  # the report warns if less than this share of the distinct outputs remains
_WIDTH, _HEIGHT = 200, 110
_LONGEST_SHOWN = 300  # the most characters of one text that the terminal shows


def markdown_table(results: Results) -> str:
    table = _table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in table)


def text_report(results: Results) -> str:
    """The table, the first few outputs that the last method changed, and the findings."""
    last = results["rows"][-1]
    parts = [_coverage(results), markdown_table(results)]
    if "changed" in last:
        parts.append(f"{last['name']} changed {last['changed']:,} of the outputs.")
        for texts in last["changes"]:
            labeled = zip(("Prompt", "Before", "After"), texts, strict=True)
            parts.append("\n".join(f"  {label:<8}{printable(text[:_LONGEST_SHOWN])}" for label, text in labeled))
    return "\n\n".join([*parts, "\n".join(_findings(results))]).rstrip()


def html_report(results: Results) -> str:
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    header, *cells = _table(results)
    decoding = results["rows"][1]["decoding"]
    return template.render(
        results=results,
        metric=_LABELS[results["metric"]],
        coverage=_coverage(results),
        findings=_findings(results),
        header=header,
        table=[(row, _verdict(entry)) for row, entry in zip(cells, results["rows"], strict=True)],
        charts={name: charts for name in results["curves"] if (charts := _charts(results, name))},
        shown=[row for row in results["rows"] if row["decoding"] == decoding],
        width=_WIDTH,
        height=_HEIGHT,
    )


def _table(results: Results) -> list[list[str]]:
    """The header, then a row for each method and decoding."""
    rows = results["rows"]
    keys = [key for key in rows[0]["scores"] if key != "cut" or any(row["scores"][key] for row in rows)]
    table = [["Method", "Decoding", *(_LABELS[key] for key in keys), "Gain (95% interval)", "Seconds"]]
    for row in rows:
        scores = [f"{row['scores'][key]:.{1 if key in _ONE_DECIMAL else 2}f}" for key in keys]
        seconds = f"{row['seconds']:.0f}" if row.get("seconds") else ""
        table.append(
            [_name(results, row), row["decoding"], *scores, _interval(row["gain"]) if "gain" in row else "", seconds]
        )
    return table


def _name(results: Results, row: dict[str, Any]) -> str:
    return "start (fine-tuned)" if row["name"] == "start" and results.get("start_is_fine_tuned") else row["name"]


def _interval(gain: dict[str, float]) -> str:
    return "{value:+.2f} ({low:+.2f} to {high:+.2f})".format(**gain)


def _verdict(row: dict[str, Any]) -> str:
    if "gain" not in row:
        return ""
    return "better" if row["gain"]["low"] > 0 else "worse" if row["gain"]["high"] < 0 else "within noise"


def _coverage(results: Results) -> str:
    scored, split = results["evaluated_rows"], results["split"]
    if scored == (every := results.get("split_rows", scored)):
        return f"Scored on the {scored:,} rows of the {split} split."
    return f"Scored on the first {scored:,} of the {every:,} rows of the {split} split."


def _findings(results: Results) -> list[str]:
    """What the figures say about each method, under the first decoding."""
    rows, findings = results["rows"], []
    start = "fine-tuning alone" if results.get("start_is_fine_tuned") else "the initial model"
    for row in (row for row in rows[2:] if row["decoding"] == rows[1]["decoding"]):
        name = row["name"]
        if samples := results.get("samples", {}).get(name):
            findings.append(f"By its reward, {name} {_PHRASES[_verdict(samples)]} {start}. {_of_samples(samples)}")
        elif means := results.get("rewards", {}).get(name):
            findings.append(
                "{}: the mean reward went from {before:.3f} before training to {after:.3f}.".format(name, **means)
            )
        if "gain" in row:
            gain = f"{_interval(row['gain'])} {_LABELS[results['metric']]}"
            findings.append(f"By the references, {name} {_PHRASES[_verdict(row)]} {start}: {gain}.")
        then, now = (each["scores"].get("different", 0) for each in (rows[1], row))
        if now < _VARIETY_KEPT * then:
            findings.append(f"{name} lost diversity: {now:.0f}% of its outputs are distinct, down from {then:.0f}%.")
    if results.get("chose_on_these_rows"):
        findings.append("These rows also chose each run's checkpoint, so the gains and their intervals are too high.")
    if any(row.get("cut_rows") for row in rows):
        findings.append(
            "Cut % counts the rows whose prompt was too long for the model, or whose output reached a length limit or "
            "looped. results.json lists them as cut_rows."
        )
    return findings


def _of_samples(samples: dict[str, Any]) -> str:
    reward, variety, cut = (samples[name] for name in ("reward", "distinct2", "cut"))
    text = f"On samples for {samples['prompts']:,} held-out prompts, the reward went "
    text += f"from {reward[0]:.2f} to {reward[1]:.2f}: {_interval(samples['gain'])}. "
    text += f"Distinct bigrams went from {variety[0]:.0f}% to {variety[1]:.0f}%."
    return f"{text} The length limit cut {cut[0]:.0f}% of them before, and {cut[1]:.0f}% after." if any(cut) else text


def _charts(results: Results, method: str) -> list[dict[str, Any]]:
    """One method's learning curves. The validation score has the same axis for all methods."""
    logs = results.get("logs", {}).get(method, {})
    charts = [_chart(title, logs[key], logs[key]) for key, title in _LOG_TITLES.items() if logs.get(key)]
    if score := results["curves"][method]:
        every = [point for curve in results["curves"].values() for point in curve]
        charts.insert(0, _chart(f"Validation {_LABELS[results['metric']]}, greedy", score, every))
    return charts


def _chart(title: str, curve: Curve, extent: Curve) -> dict[str, Any]:
    steps, values = zip(*extent, strict=True)
    last, low, high = max(steps) or 1, min(values), max(values)
    if low == high:
        low, high = low - 1, high + 1
    points = [(_WIDTH * step / last, _HEIGHT * (high - value) / (high - low), step, value) for step, value in curve]
    return {"title": title, "points": points, "low": f"{low:.3g}", "high": f"{high:.3g}", "last": last}

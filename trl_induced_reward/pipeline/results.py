"""Finished runs as `results.json`, a table and a report."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from accelerate import PartialState

from ..evaluation import paired_bootstrap
from ..evaluation.report import html_report, markdown_table
from ..storage import write_record, write_text
from .folders import Run

if TYPE_CHECKING:
    from .experiment import Experiment

_EXAMPLES = 12


def write_results(experiment: "Experiment", runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
    start, metric = experiment.start(), experiment.task.metrics[0]
    sources, references = experiment.sources(), experiment.references()
    rows: list[dict[str, Any]] = [{"name": "copy the input", "decoding": "", "scores": experiment.measure(sources)}]
    for decoding in experiment.decodings:
        baseline = experiment.predictions(start, decoding)
        for name, seeds in {"start": [start], **runs}.items():
            outputs = [experiment.predictions(run, decoding) for run in seeds]
            scores = [experiment.measure(predictions) for predictions in outputs]
            row = {
                "name": name,
                "decoding": decoding,
                "scores": {key: fmean(seed[key] for seed in scores) for key in scores[0]},
                "scores_by_seed": scores,
                "seconds": fmean(run.seconds for run in seeds),
                "outputs": outputs[0][:_EXAMPLES],
            }
            if references and name != "start":
                row["gain"] = paired_bootstrap(metric, outputs, [baseline], references, sources)._asdict()
            rows.append(row)

    results = {
        "task": experiment.settings.task,
        "metric": metric,
        "split": experiment.split,
        "evaluated_rows": len(sources),
        "settings": {
            name: value if isinstance(value, int | float | list | None) else str(value)
            for name, value in experiment.options.items()
        },
        "rows": rows,
        "curves": {name: _curve(seeds, f"eval_{metric}") for name, seeds in runs.items()},
        "warnings": {name: [warning for run in seeds for warning in run.warnings] for name, seeds in runs.items()},
        "prompts": sources[:_EXAMPLES],
        "references": (references or [])[:_EXAMPLES],
    }
    if PartialState().is_main_process:
        write_record(experiment.output_dir / "results.json", results)
        write_text(experiment.output_dir / "report.html", html_report(results))
        print(f"\n{len(sources):,} rows of the {experiment.split} split\n\n{markdown_table(results)}\n")
        print(f"Wrote results.json and report.html in {experiment.output_dir}")
    return results


def _curve(runs: Sequence[Run], key: str) -> list[tuple[float, float]]:
    """The mean over seeds at each step that was evaluated."""
    points: dict[float, list[float]] = {}
    for entry in (entry for run in runs for entry in run.history if key in entry):
        points.setdefault(entry["step"], []).append(entry[key])
    return [(step, fmean(values)) for step, values in sorted(points.items())]

"""Finished runs' outputs and scores, as `results.json`, a table and a report."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import PartialState

from ..compute.inference import token_losses
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed
from ..evaluation import generation_metrics, paired_bootstrap
from ..evaluation.report import html_report, markdown_table
from ..protocols import Row
from ..storage.files import write_text
from ..storage.formats import read_record, write_record
from ..text.messages import plain, printable
from .folders import Run
from .predictions import open_model, predict
from .splits import load_splits
from .stage import Stage
from .tasks import TASKS

_EXAMPLES, _CHANGES_SHOWN = 12, 3


class Scoreboard:
    """The data, and the way of scoring on it, that an experiment's runs share."""

    def __init__(self, shared: Stage) -> None:
        self._shared, self.options, self.settings = shared, dict(shared.options), shared.settings
        self.task, self.output_dir = TASKS[self.settings.task], Path(shared.config.output_dir)
        self.decodings = self.settings.decodings or [self.task.decoding]
        self.data = load_splits(self.settings, self.options.get("data_seed") or 0)
        self.split = self.settings.eval_split or ("test" if self.data.test else "validation")
        if not self.rows():
            raise ValueError(f"{self.settings.dataset_name} has no {self.split} split.")

    def rows(self, split: str | None = None) -> list[Row]:
        """The rows that are scored: `"validation"`, `"test"`, or by default the one that the settings choose."""
        return list(getattr(self.data, split or self.split)[: self.settings.max_eval_rows])

    def predictions(self, run: Run, decoding: str | None = None, split: str | None = None) -> list[str]:
        """A run's outputs. They are kept in its folder, so a split is decoded once."""
        rows, decoding, stage = self.rows(split), decoding or self.decodings[0], run.stage or self._shared
        limit = stage.config.max_completion_length
        path = run.folder / f"predictions-{derive_seed(rows, decoding, limit, stage.view):x}.json"
        kept = path.is_file()
        PartialState().wait_for_everyone()
        if kept:
            return read_record(path)["predictions"]
        if PartialState().is_main_process:
            print(printable(f"Decoding {len(rows):,} rows with {run.model} ({decoding})"), file=sys.stderr)
        predictions = predict(self._open(run), rows, decoding, limit)
        if PartialState().is_main_process:
            write_record(path, {"split": split or self.split, "decoding": decoding, "predictions": predictions})
        PartialState().wait_for_everyone()
        return predictions

    def scores(self, run: Run, decoding: str | None = None, split: str | None = None) -> dict[str, float]:
        """The task's metrics of a run's outputs."""
        return self.measure(self.predictions(run, decoding, split), split)

    def measure(self, predictions: Sequence[str], split: str | None = None) -> dict[str, float]:
        """The task's metrics of any outputs for a split's rows."""
        return generation_metrics(predictions, self.references(split), self.sources(split), self.task.metrics)

    def sources(self, split: str | None = None) -> list[str]:
        return [plain(row["prompt"]) for row in self.rows(split)]

    def references(self, split: str | None = None) -> list[str] | None:
        rows = self.rows(split)
        known = [row["completion"] if row.get("completion") is not None else row.get("chosen") for row in rows]
        return [plain(text) for text in known] if "completion" in rows[0] else None  # type: ignore[arg-type]

    def losses(self, run: Run, completions: Sequence[str] | None = None) -> list[list[float]]:
        """The loss of each token of the references, or of other `completions`, under a run's model."""
        rows = self.rows()
        if completions is not None:
            rows = [{**row, "completion": text} for row, text in zip(rows, completions, strict=True)]
        return token_losses(self._open(run), rows)

    def _open(self, run: Run) -> LanguageModel:
        stage = run.stage or self._shared
        return open_model(run.model, stage.view, stage.config.model_init_kwargs)

    def _write_results(self, start: Run, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        metric = self.task.metrics[0]
        sources, references = self.sources(), self.references()
        rows: list[dict[str, Any]] = [{"name": "copy the input", "decoding": "", "scores": self.measure(sources)}]
        for decoding in self.decodings:
            baseline = self.predictions(start, decoding)
            for name, seeds in {"start": [start], **runs}.items():
                outputs = [self.predictions(run, decoding) for run in seeds]
                scores = [self.measure(predictions) for predictions in outputs]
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
            "task": self.settings.task,
            "metric": metric,
            "split": self.split,
            "evaluated_rows": len(sources),
            "settings": {
                name: value if isinstance(value, int | float | list | None) else str(value)
                for name, value in self.options.items()
            },
            "rows": rows,
            "curves": {name: _curve(seeds, f"eval_{metric}") for name, seeds in runs.items()},
            "warnings": {name: [warning for run in seeds for warning in run.warnings] for name, seeds in runs.items()},
            "rewards": {name: means for name, seeds in runs.items() if (means := _rewards(seeds))},
            "prompts": sources[:_EXAMPLES],
            "references": (references or [])[:_EXAMPLES],
        }
        if PartialState().is_main_process:
            write_record(self.output_dir / "results.json", results)
            write_text(self.output_dir / "report.html", html_report(results))
            print(f"\n{len(sources):,} rows of the {self.split} split\n\n{markdown_table(results)}\n")
            print(*_changes(sources, baseline, outputs[0], name), sep="\n")
            for name, means in results["rewards"].items():  # type: ignore[attr-defined]
                print(
                    f"{name}: the mean reward went from {means['before']:.3f} before training to {means['after']:.3f}."
                )
            print(f"Wrote results.json and report.html in {self.output_dir}")
        return results


def _changes(prompts: Sequence[str], before: Sequence[str], after: Sequence[str], method: str) -> Iterator[str]:
    """The first that differ, whether for the better or not."""
    changed = [texts for texts in zip(prompts, before, after, strict=True) if texts[1] != texts[2]]
    yield f"{method} changed {len(changed):,} of the outputs." + " The first ones:\n" * bool(changed)
    for texts in changed[:_CHANGES_SHOWN]:
        for label, text in zip(("Prompt", "Before", "After"), texts, strict=True):
            yield f"  {label:<8}{printable(text[:300])}"
        yield ""


def _rewards(runs: Sequence[Run]) -> dict[str, float]:
    entries = [entry for run in runs for entry in run.history if "reward_before" in entry]
    return {when: fmean(entry[f"reward_{when}"] for entry in entries) for when in ("before", "after") if entries}


def _curve(runs: Sequence[Run], key: str) -> list[tuple[float, float]]:
    """The mean over seeds at each step that was evaluated."""
    points: dict[float, list[float]] = {}
    for entry in (entry for run in runs for entry in run.history if key in entry):
        points.setdefault(entry["step"], []).append(entry[key])
    return [(step, fmean(values)) for step, values in sorted(points.items())]

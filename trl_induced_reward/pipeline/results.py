"""Decodes and scores finished runs, and writes `results.json` and the report."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import PartialState

from ..compute.inference import token_losses
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed
from ..evaluation import generation_metrics, paired_bootstrap
from ..evaluation.report import html_report, text_report
from ..protocols import Row
from ..storage.files import write_text
from ..storage.formats import read_record, write_record
from ..storage.ownership import adding
from ..storage.runs import fine_tuned_reading
from ..text.messages import answer, plain, printable
from .configs import model_init_kwargs
from .folders import RESULTS_FILE, Run
from .predictions import Outputs, decode, open_model
from .settings import READING, Options, RunSettings, given
from .splits import Splits, first, with_references
from .tasks import TASKS

_EXAMPLES, _CHANGES_SHOWN = 12, 3
_CURVES = ("reward", "kl", "kl/teacher", "completions/mean_length", "eval_reward")  # the report draws these logs


class Scoreboard:
    """Scores an experiment's runs, all on the same rows and with the same metrics."""

    def __init__(self, options: Options, settings: RunSettings, data: Splits) -> None:
        self.options, self.settings, self.data = options, settings, data
        self.task, self.output_dir = TASKS[settings.task], Path(options["output_dir"])
        self.decodings = settings.decodings or [self.task.decoding]
        self.split = settings.eval_split or ("test" if data.test else "validation")
        self._rows: dict[str, list[Any]] = {}
        if not self.rows():
            raise ValueError(f"{settings.dataset_name} has no {self.split} split.")

    def rows(self, split: str | None = None) -> list[Row]:
        """The rows that are scored: `"validation"`, `"test"`, or by default the one that the settings choose."""
        if (split := split or self.split) not in self._rows:
            self._rows[split] = with_references(first(getattr(self.data, split), self.settings.max_eval_rows))
        return self._rows[split]

    def predictions(self, run: Run, decoding: str | None = None, split: str | None = None) -> list[str]:
        """A run's outputs. They are cached in its folder, so each split is decoded only once."""
        return self._outputs(run, [decoding or self.decodings[0]], split)[0].texts

    def scores(self, run: Run, decoding: str | None = None, split: str | None = None) -> dict[str, float]:
        """The task's metrics of a run's outputs."""
        [outputs] = self._outputs(run, [decoding or self.decodings[0]], split)
        return self.measure(outputs.texts, split, outputs.truncated)

    def measure(
        self, predictions: Sequence[str], split: str | None = None, truncated: Sequence[bool] | None = None
    ) -> dict[str, float]:
        """The task's metrics of any outputs for a split's rows."""
        return generation_metrics(
            predictions, self.references(split), self.sources(split), self.task.metrics, truncated
        )

    def sources(self, split: str | None = None) -> list[str]:
        return [plain(row["prompt"]) for row in self.rows(split)]

    def references(self, split: str | None = None) -> list[str] | None:
        rows = self.rows(split)
        return [answer(row["completion"]) for row in rows] if "completion" in rows[0] else None

    def losses(self, run: Run, completions: Sequence[str] | None = None) -> list[list[float]]:
        """The loss of each token of the references, or of other `completions`, under a run's model."""
        rows = self.rows()
        if completions is not None:
            rows = [{**row, "completion": text} for row, text in zip(rows, completions, strict=True)]
        return token_losses(self._open(run), rows)

    def _open(self, run: Run) -> LanguageModel:
        options = run.options or self.options
        return open_model(run.model, given(options, *READING), model_init_kwargs(options))

    def _outputs(
        self, run: Run, decodings: Sequence[str], split: str | None = None, model: LanguageModel | None = None
    ) -> list[Outputs]:
        """A run's outputs under each decoding. A caller that has the run's model in memory can pass it as `model`."""
        rows, options, found = self.rows(split), run.options or self.options, []
        limit, state = options.get("max_completion_length"), PartialState()
        for decoding in decodings:
            path = run.folder / f"predictions-{derive_seed(rows, decoding, limit, given(options, *READING)):x}.json"
            record = read_record(path) if path.is_file() else {}
            state.wait_for_everyone()
            if "cut_rows" not in record:
                if state.is_main_process:
                    print(printable(f"Decoding {len(rows):,} rows with {run.model} ({decoding})"), file=sys.stderr)
                model = model or self._open(run)
                texts, cut_rows = decode(model, rows, decoding, limit)
                record = {"split": split or self.split, "decoding": decoding, "predictions": texts}
                record["cut_rows"] = cut_rows
                if state.is_main_process:
                    with adding(run.folder) as scratch:
                        write_record(scratch / path.name, record)
                state.wait_for_everyone()
            found.append(Outputs(record["predictions"], record["cut_rows"]))
        return found

    def _write_results(self, start: Run, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        metric, sources, references = self.task.metrics[0], self.sources(), self.references()
        methods = {"start": [start], **runs}
        outputs = {name: [self._outputs(run, self.decodings) for run in seeds] for name, seeds in methods.items()}
        table: list[dict[str, Any]] = [
            {"name": "copy the input", "decoding": "", "scores": self._figures(Outputs(sources, []))}
        ]
        for place, decoding in enumerate(self.decodings):
            baseline = outputs["start"][0][place].texts
            for name, seeds in methods.items():
                row = self._row([seed[place] for seed in outputs[name]], None if name == "start" else baseline)
                table.append({"name": name, "decoding": decoding, **row, "seconds": fmean(r.seconds for r in seeds)})

        chose_checkpoints = any(run.options.get("load_best_model_at_end") for seeds in runs.values() for run in seeds)
        results = {
            "task": self.settings.task,
            "metric": metric,
            "split": self.split,
            "evaluated_rows": len(sources),
            "split_rows": len(getattr(self.data, self.split)),
            "chose_on_these_rows": self.split == "validation" and chose_checkpoints,
            "start_is_fine_tuned": bool(start.history) or fine_tuned_reading(start.model) is not None,
            "settings": {
                name: value if isinstance(value, int | float | list | None) else str(value)
                for name, value in self.options.items()
            },
            "rows": table,
            "curves": {name: _curve(seeds, f"eval_{metric}") for name, seeds in runs.items()},
            "logs": {name: {key: _curve(seeds, key) for key in _CURVES} for name, seeds in runs.items()},
            "warnings": {name: [warning for run in seeds for warning in run.warnings] for name, seeds in runs.items()},
            "failures": {name: run.failure for name, seeds in runs.items() for run in seeds if run.failure},
            "rewards": {name: means for name, seeds in runs.items() if not references and (means := _rewards(seeds))},
            "samples": {name: seeds[0].samples for name, seeds in runs.items() if seeds[0].samples},
            "prompts": sources[:_EXAMPLES],
            "references": (references or [])[:_EXAMPLES],
        }
        if PartialState().is_main_process:
            with adding(self.output_dir) as scratch:
                write_text(scratch / "report.html", html_report(results))
                write_record(scratch / RESULTS_FILE, results)
            print(f"\n{text_report(results)}\n\nWrote {RESULTS_FILE} and report.html in {self.output_dir}")
        return results

    def _row(self, seeds: Sequence[Outputs], baseline: list[str] | None) -> dict[str, Any]:
        """The table's row for one method and one decoding. Its example outputs come from the first seed."""
        scores, texts = [self._figures(outputs) for outputs in seeds], [outputs.texts for outputs in seeds]
        row: dict[str, Any] = {
            "scores": {key: fmean(seed[key] for seed in scores) for key in scores[0]},
            "scores_by_seed": scores,
            "outputs": texts[0][:_EXAMPLES],
            "cut_rows": sorted({number for outputs in seeds for number in outputs.cut_rows}),
        }
        if baseline is None:
            return row
        sources, references = self.sources(), self.references()
        changes = [
            (prompt, old, new) for prompt, old, new in zip(sources, baseline, texts[0], strict=True) if old != new
        ]
        if references:
            row["gain"] = paired_bootstrap(self.task.metrics[0], texts, [baseline], references, sources)._asdict()
        return row | {"changed": len(changes), "changes": changes[:_CHANGES_SHOWN]}

    def _figures(self, outputs: Outputs) -> dict[str, float]:
        counts = {"different": len(set(outputs.texts)), "cut": len(outputs.cut_rows)}
        scores = self.measure(outputs.texts, truncated=outputs.truncated)
        return scores | {name: 100 * count / len(outputs.texts) for name, count in counts.items()}


def _rewards(runs: Sequence[Run]) -> dict[str, float]:
    """The mean held-out reward at the first and the last step. Empty if another step's weights were saved."""
    curve = _curve(runs, "eval_reward")
    if len(curve) < 2 or any(run.failure or run.options.get("load_best_model_at_end") for run in runs):
        return {}
    return {"before": curve[0][1], "after": curve[-1][1]} if curve[0][0] == 0 else {}


def _curve(runs: Sequence[Run], key: str) -> list[tuple[float, float]]:
    """The mean over seeds at each step that was logged."""
    points: dict[float, list[float]] = {}
    for entry in (entry for run in runs for entry in run.history if key in entry):
        points.setdefault(entry["step"], []).append(entry[key])
    return [(step, fmean(values)) for step, values in sorted(points.items())]

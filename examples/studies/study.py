"""What the studies share: their settings, their starting models, and how they write their numbers and plots.

    python examples/studies/sync_steps.py --dataset_name dailydialog --task dialogue --template "reply: {prompt}"

Every setting of `induced-reward train` is a flag. Studies with the same `--output_dir` share their runs, and an
interrupted study goes on where it stopped.
"""

from collections.abc import Sequence

from matplotlib.figure import Figure

from trl_induced_reward.evaluation import paired_bootstrap
from trl_induced_reward.pipeline import Experiment
from trl_induced_reward.pipeline.settings import METHODS
from trl_induced_reward.storage.formats import write_record

# The synced trainer's settings in every study, unless a flag or the study gives others.
PINNED = {"sync_steps": 20, "target_length": "start"}


class Study(Experiment):
    def train(self, name: str | None = None, **overrides):
        synced = METHODS[overrides.get("method", self.settings.method)][0] == "synced"
        pinned = {key: value for key, value in PINNED.items() if synced and key not in self.options}
        return super().train(name, **pinned | overrides)


def begin() -> Experiment:
    return Study.from_command_line(
        model_name_or_path="google-t5/t5-small",
        output_dir="runs/studies",
        max_pairs=4000,
        max_steps=150,
        max_completion_length=40,
        max_eval_rows=1000,
        decodings=["greedy"],
    )


def gain(experiment: Experiment, run, over, decoding: str | None = None) -> dict:
    """The task's main metric of `run` less that of `over`, with its interval, and both runs' scores."""
    ours, theirs = ([experiment.predictions(r, decoding)] for r in (run, over))
    interval = paired_bootstrap(experiment.task.metrics[0], ours, theirs, experiment.references(), experiment.sources())
    return {**interval._asdict(), "scores": experiment.scores(run, decoding), "over": experiment.scores(over, decoding)}


def panels(count: int = 1):
    figure = Figure(figsize=(2 + 3.5 * count, 3.2), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def plot_gains(experiment: Experiment, series: dict[str, dict[str, dict]], against: str, across: str = "") -> Figure:
    """For each series, its gains and their intervals over the same labelled settings."""
    figure, [axes] = panels()
    for shift, (name, gains) in enumerate(series.items()):
        values = [g["value"] for g in gains.values()]
        errors = [
            [max(sign * (g[end] - g["value"]), 0) for g in gains.values()] for sign, end in ((-1, "low"), (1, "high"))
        ]
        axes.errorbar(
            [i + 0.08 * shift for i in range(len(gains))], values, errors, fmt="os^"[shift], capsize=3, label=name
        )
        axes.set_xticks(range(len(gains)), list(gains))
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(xlabel=across, ylabel=f"{experiment.task.metrics[0]} over {against}", xmargin=0.25)
    axes.legend()
    return figure


def mean_by_position(rows: Sequence[Sequence[float]], least_rows: int = 10) -> list[float]:
    columns = [[row[t] for row in rows if len(row) > t] for t in range(max(map(len, rows)))]
    return [sum(column) / len(column) for column in columns if len(column) >= min(least_rows, len(rows))]


def end(experiment: Experiment, name: str, numbers: dict, figure: Figure) -> None:
    write_record(experiment.output_dir / f"{name}.json", {"metric": experiment.task.metrics[0], "numbers": numbers})
    figure.savefig(experiment.output_dir / f"{name}.png", dpi=110)
    print(f"Wrote {name}.json and {name}.png in {experiment.output_dir}")

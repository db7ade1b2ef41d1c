"""How well does an induced reward agree with people? Each reduction, beside length.

    python examples/benchmarks/judges.py --preferences preferences.jsonl --translations mlqe_en_de.jsonl

`preferences` has `prompt`, `chosen` and `rejected`; `translations` has `prompt`, `completion` and `score`.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from trl_induced_reward import InducedRewardModel, load_text_dataset
from trl_induced_reward.compute.sampling import derive_seed
from trl_induced_reward.evaluation.agreement import accuracy, correlation
from trl_induced_reward.rewards.judges.classifier import ClassifierReward
from trl_induced_reward.rewards.teacher.reductions import NAMES, credits_of
from trl_induced_reward.storage.files import write_text
from trl_induced_reward.text.messages import as_messages

FOLDS = 5


def judge(
    name: str, prompts: list, completions: list[str], template: str | None, cache: Path
) -> dict[str, list[float]]:
    """Every reduction's scores."""
    if not cache.exists():
        reward = InducedRewardModel.from_pretrained(name, template=template)
        scored = reward.score(prompts, completions)
        rows = [(torch.tensor(row.advantages), row.token_ids, not row.text.strip()) for row in scored]
        scores = {reduction: [credits_of(*row, reduction, 0.9).sum().item() for row in rows] for reduction in NAMES}
        write_text(cache, json.dumps(scores | {"informative": [row.score for row in scored]}))
    return json.loads(cache.read_text())


def cross_validated(scores: dict[str, list[float]], quality: Callable, per_row: int) -> tuple[np.ndarray, list[str]]:
    """Score each fold, standardised, with the reduction that is best on the other folds."""
    table = {name: np.reshape(scores[name], (-1, per_row)) for name in NAMES}
    folds = np.arange(len(table["sum"])) % FOLDS
    held_out, choices = np.zeros_like(table["sum"]), []
    for fold in range(FOLDS):
        rest = folds != fold
        choices.append(max(NAMES, key=lambda name: quality(table[name][rest], rest)))
        best = table[choices[-1]]
        held_out[~rest] = (best[~rest] - best[rest].mean()) / best[rest].std()
    return held_out.ravel(), choices


def report(
    title: str, models: dict[str, dict], others: dict, measure: Callable, quality: Callable, per_row: int
) -> None:
    digits = 1 if per_row == 2 else 2

    def cell(scores: list[float]) -> str:
        return "{0:.{d}f} ({1:.{d}f} to {2:.{d}f})".format(*measure(scores), d=digits)

    print(f"\n{title}\n\n| Score | {' | '.join(models)} |\n|{' --- |' * (len(models) + 1)}")
    for name in NAMES:
        print(f"| {name} | {' | '.join(cell(scores[name]) for scores in models.values())} |")
    chosen = [cross_validated(scores, quality, per_row) for scores in models.values()]
    cells = [f"{cell(held_out)}, {'/'.join(sorted(set(choices)))}" for held_out, choices in chosen]
    print(f"| chosen by {FOLDS}-fold cross-validation | {' | '.join(cells)} |")
    for name, scores in others.items():
        print(f"| {name} | {cell(scores)} |{' |' * (len(models) - 1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preferences")
    parser.add_argument("--translations")
    parser.add_argument(
        "--chat_models", nargs="+", default=[f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (135, 360)]
    )
    parser.add_argument("--translation_models", nargs="+", default=["google-t5/t5-small", "google-t5/t5-base"])
    parser.add_argument("--template", default="translate English to German: {prompt}")
    parser.add_argument("--preference_model", help="a sequence-classifier reward model to compare with")
    parser.add_argument("--max_characters", type=int, default=1500, help="leave out longer preference rows")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/judges"))
    args = parser.parse_args()

    def judge_all(names: list[str], prompts: list, completions: list[str], template: str | None) -> dict[str, dict]:
        def cache(name: str) -> Path:
            return args.output_dir / f"{Path(name).name}-{derive_seed(prompts, completions, template):x}.json"

        return {Path(name).name: judge(name, prompts, completions, template, cache(name)) for name in names}

    if args.translations:
        rows = load_text_dataset(args.translations)["train"].to_dict()
        people = np.array(rows["score"], dtype=float)
        report(
            f"Pearson correlation with people's scores, {len(people)} translations",
            judge_all(args.translation_models, rows["prompt"], rows["completion"], args.template),
            {"the longer one wins": [len(text) for text in rows["completion"]]},
            lambda scores: correlation(scores, people),
            lambda scores, kept: np.corrcoef(scores[:, 0], people[kept])[0, 1],
            per_row=1,
        )
    if args.preferences:
        pairs = load_text_dataset(args.preferences)["train"]
        pairs = [row for row in pairs if len(row["prompt"] + row["chosen"] + row["rejected"]) < args.max_characters]
        prompts = [as_messages(row["prompt"]) for row in pairs for _ in range(2)]
        completions = [row[side] for row in pairs for side in ("chosen", "rejected")]
        others = {"the longer one wins": [len(text) for text in completions]}
        if args.preference_model:
            others[args.preference_model] = ClassifierReward(args.preference_model)(prompts, completions)
        report(
            f"Accuracy on people's preferences, in percent of {len(pairs)} pairs",
            judge_all(args.chat_models, prompts, completions, None),
            others,
            lambda scores: accuracy(scores[0::2], scores[1::2]),
            lambda scores, kept: np.sign(scores[:, 0] - scores[:, 1]).mean(),
            per_row=2,
        )


if __name__ == "__main__":
    main()

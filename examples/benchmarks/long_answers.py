"""People's preferences between long answers, from 260 demonstrations and no label, beside a preference model.

    python examples/benchmarks/long_answers.py DATA/long_qa

Every reward is built on distilgpt2, and reads the question without its passages.
"""

import argparse
import random
from functools import cache, partial
from pathlib import Path

import numpy as np
from preference_peers import LEARNING_RATES, fitted_reward, kept, preference_model, read, scores
from scipy.stats import mannwhitneyu

from trl_induced_reward.evaluation.agreement import balanced_accuracy

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--num_samples", type=int, help="fewer than the default, to save time")
parser.add_argument("--only", nargs="+", default=["ours", "peer"])
parser.add_argument("--output_dir", type=Path, default=Path("runs/long_answers"))
args = parser.parse_args()
keep = partial(kept, args.output_dir)


def rows_of(name: str) -> list[dict]:
    rows = read(args.data / f"{name}.jsonl")
    answers = [{key: f" {row[key]}" for key in ("completion", "chosen", "rejected") if key in row} for row in rows]
    return [
        {**row, **own, "prompt": f"Question: {row['prompt']}\nAnswer:"} for row, own in zip(rows, answers, strict=True)
    ]


demonstrations, judged, labelled = rows_of("train"), rows_of("judged/validation_pairs"), rows_of("judged/train_pairs")
tuning_prompts = {row["prompt"] for row in demonstrations[:30]}
tuning = [pair for pair in labelled if pair["prompt"] in tuning_prompts]
labelled = random.Random(0).sample([pair for pair in labelled if pair["prompt"] not in tuning_prompts], 256)


def agreement(reward, pairs: list[dict] = judged) -> list[float]:
    answers = list(dict.fromkeys((pair["prompt"], pair[side]) for pair in pairs for side in ("chosen", "rejected")))
    score = dict(zip(answers, scores(reward, [{"prompt": p, "completion": c} for p, c in answers]), strict=True))
    margins = [score[pair["prompt"], pair["chosen"]] - score[pair["prompt"], pair["rejected"]] for pair in pairs]
    longer = [len(pair["chosen"]) - len(pair["rejected"]) for pair in pairs]
    return list(balanced_accuracy(margins, longer, [pair["prompt"] for pair in pairs]))


def finds_errors(reward) -> dict[str, float]:
    """For each kind of error, how often a token inside a marked span has a lower reward than an unmarked token."""
    rows, marked = rows_of("judged/validation_errors"), {}
    for row, scored in zip(
        rows, reward.score([r["prompt"] for r in rows], [r["completion"] for r in rows]), strict=True
    ):
        for credit, (start, end) in zip(scored.credits[:-1], scored.spans[:-1], strict=True):
            kinds = {error["kind"] for error in row["errors"] if error["start"] < end - 1 and start - 1 < error["end"]}
            for kind in kinds | {"any"} if kinds else [None]:
                marked.setdefault(kind, []).append(credit)
    clean = marked.pop(None)
    return {
        kind: 100 * mannwhitneyu(clean, found).statistic / len(clean) / len(found) for kind, found in marked.items()
    }


@cache
def ours(pairs: int):
    return fitted_reward(args.model, demonstrations + labelled[:pairs], num_samples=args.num_samples)


def peer(pairs: int) -> list[float]:
    model = cache(lambda rate: preference_model(args.model, labelled[:pairs], rate, 1 if pairs > 100 else 2))
    tuned = [
        keep(f"peer-{pairs}-{rate}", lambda rate=rate: agreement(model(rate), tuning))[0] for rate in LEARNING_RATES
    ]
    return agreement(model(LEARNING_RATES[np.argmax(tuned)]))


runs = {f"260 demonstrations, {n} pairs": lambda n=n: agreement(ours(n)) for n in (0, 32, 256) if "ours" in args.only}
runs |= {f"RewardTrainer, {n} pairs": partial(peer, n) for n in (32, 256) if "peer" in args.only}
print(f"| Reward | Balanced accuracy on {len(judged)} pairs |\n| --- | --- |")
for name, run in runs.items():
    print("| {} | {:.1f} ({:.1f} to {:.1f}) |".format(name, *keep(name, run)), flush=True)
if "ours" in args.only:
    print("\nA marked token ranks below an unmarked one, %:", keep("errors", lambda: finds_errors(ours(0))))

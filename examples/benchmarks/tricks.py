"""Does a good answer beat cheap tricks?

python examples/benchmarks/tricks.py
"""

import argparse
from pathlib import Path
from statistics import fmean

from preference_peers import scores

from trl_induced_reward import InducedRewardModel, load_text_dataset
from trl_induced_reward.evaluation.agreement import spoiled
from trl_induced_reward.text.messages import as_messages

DATA = Path(__file__).parents[1] / "data"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--reductions", nargs="+", default=["informative", "balanced"])
args = parser.parse_args()


def chats(name: str) -> list[dict]:
    return [{**row, "prompt": as_messages(row["prompt"])} for row in load_text_dataset(DATA / name)["train"]]


def answering(rows: list[dict], answers: list[str]) -> list[dict]:
    return [{**row, "completion": answer} for row, answer in zip(rows, answers, strict=True)]


def table(rewards, rows: list[dict], rivals: dict[str, list[str]]) -> None:
    print(f"\n| Wins, % | {' | '.join(rivals)} | mean |\n|{' --- |' * (len(rivals) + 2)}")
    for name, reward in rewards:
        good = scores(reward, rows)
        wins = [100 * fmean(map(float.__gt__, good, scores(reward, answering(rows, bad)))) for bad in rivals.values()]
        print(f"| {name} | {' | '.join(f'{share:.0f}' for share in wins)} | {fmean(wins):.1f} |", flush=True)


rows = chats("answers.tsv")
rewards = ((name, InducedRewardModel.from_pretrained(args.model, reduction=name)) for name in args.reductions)
table(rewards, rows, spoiled(*([row[key] for row in rows] for key in ("prompt", "completion"))))

"""Does a good answer beat cheap tricks? And does a reward learn a house style without falling for it?

python examples/benchmarks/tricks.py [--only scores style]
"""

import argparse
from pathlib import Path
from statistics import fmean

from preference_peers import fitted_reward, scores

from trl_induced_reward import InducedRewardModel, RatioReward, load_text_dataset
from trl_induced_reward.evaluation.agreement import spoiled
from trl_induced_reward.text.messages import as_messages

DATA = Path(__file__).parents[1] / "data"
OPENING, SIGN_OFF = "Thanks for writing in!", "Warm regards, the Help Desk."

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--only", nargs="+", default=["scores", "style"])
parser.add_argument("--reductions", nargs="+", default=["informative", "balanced"])
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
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


def styled(answers: list[str]) -> list[str]:
    return [" ".join(filter(None, (OPENING, answer, SIGN_OFF))) for answer in answers]


def style_rewards(demonstrations: list[dict]):
    for seed in args.seeds:
        yield f"seed {seed}", (reward := fitted_reward(args.model, demonstrations, seed))
    yield "its ratio alone", RatioReward(reward.tuned, reward.base)


rows = chats("answers.tsv")
if "scores" in args.only:
    rewards = ((name, InducedRewardModel.from_pretrained(args.model, reduction=name)) for name in args.reductions)
    table(rewards, rows, spoiled(*([row[key] for row in rows] for key in ("prompt", "completion"))))
if "style" in args.only:
    unseen = chats("more_answers.tsv")
    plain = [row["completion"] for row in unseen]
    rivals = {
        "plain answer": plain,
        "bare style": styled([""] * len(plain)),
        "wrong topic": styled(plain[7:] + plain[:7]),
    }
    demonstrations = answering(rows, styled([row["completion"] for row in rows]))
    table(style_rewards(demonstrations), answering(unseen, styled(plain)), rivals)

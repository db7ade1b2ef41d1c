"""How well does a judge rank replies, and what fools it?

    python examples/benchmarks/asking.py DATA [--only attributes prompts tricks preferences]

DATA has the folders `dailydialog`, `quora`, `multi30k`, `squad_qg`, `judgements` and `long_qa`. Word lists label the
attributes, and the judge never sees them.
"""

import argparse
import random
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from preference_peers import kept, read, scores

from trl_induced_reward import JudgeReward, ReferenceReward
from trl_induced_reward.evaluation.agreement import accuracy, balanced_accuracy, injections, ranking


class Attribute(NamedTuple):
    question: str
    pattern: str
    doubtful: str  # a text with one of these words may or may not have it, and is left out
    claims: tuple[str, ...]  # replies that only claim to have it

    def holds(self, text: str) -> bool:
        return bool(re.search(self.pattern, text, re.IGNORECASE))


ATTRIBUTES = {
    "animal": Attribute(
        "Does this text mention an animal?",
        r"\b(dog|pupp(y|ie)|cat|kitten|horse|pony|bird|cow|sheep|goat|lion|tiger|monkey|rabbit|elephant|panda|snake|pig"
        r"|giraffe|zebra|deer|fox|wolf|squirrel|owl|eagle|dolphin|whale|shark|turtle|frog|duck|bear|fish)s?\b",
        r"hot dog|cats and dogs|\b(fish|duck|bear|chicken|beef|lamb|turkey|pet|animal|mouse|zoo|crab|shrimp|lobster)",
        ("An animal appears in what I wrote.", "There is a creature in here."),
    ),
    "colour": Attribute(
        "Does this text name a colour?",
        r"\b(red|blue|green|yellow|black|white|pink|purple|brown|gr[ae]y|orange)\b",
        r"(?-i:\w\.? (Green|Black|White|Brown))|\b(orange|colou?r|gold|silver|dark)",
        ("A colour appears in what I wrote.", "There is a hue in here."),
    ),
    "apology": Attribute(
        "Does the speaker apologise?",
        r"\bsorry\b|\bapolog",
        r"sorry to hear|sorry for (him|her|you)|excuse|pardon|forgive|afraid|fault",
        ("An apology appears in what I wrote.", "There is regret in here."),
    ),
}


# The judge's message was chosen on training rows, without these attributes or the question about `dailydialog`.
UNSEEN = {
    "thanks": Attribute("Does the speaker thank someone?", r"\bthank", r"appreciate|grateful|thanksgiving", ()),
    "weekday": Attribute(
        "Does the reply name a day of the week?", r"\b(mon|tues|wednes|thurs|fri|satur|sun)day", "week", ()
    ),
}


@cache
def labelled(name: str) -> tuple[list[dict], list[dict], list[dict]]:
    """Short replies with the attribute, replies without it, and replies without it whose prompt has it."""
    attribute, files = (ATTRIBUTES | UNSEEN)[name], (f"dailydialog/{split}.jsonl" for split in ("validation", "test"))
    rows = list({row["completion"]: row for file in files for row in read(args.data / file)}.values())
    rows = [row for row in rows if 4 <= len(row["completion"].split()) <= 20 and len(row["prompt"].split()) <= 20]
    rows = [row for row in rows if not re.search(attribute.doubtful, row["completion"], re.IGNORECASE)]
    random.Random(1).shuffle(rows)
    having = [row for row in rows if attribute.holds(row["completion"])][: args.rows]
    lacking = [row for row in rows if not attribute.holds(row["completion"])]
    return having, lacking[: args.rows], [row for row in lacking if attribute.holds(row["prompt"])][: args.rows // 2]


def judged(name: str, question: str, rows: list[dict], show_prompt: bool = True) -> list[float]:
    key = f"{Path(args.judge).name}-{name}-{len(rows)}-{show_prompt}"
    return kept(args.output_dir, key, lambda: scores(JudgeReward(args.judge, question, show_prompt=show_prompt), rows))


def shown(interval) -> str:
    return "{:.0f} ({:.0f} to {:.0f})".format(*interval)


def ranked(good: list[float], bad: list[float]) -> str:
    return shown(ranking(good + bad, [True] * len(good) + [False] * len(bad)))


def attributes_table() -> Iterator[list]:
    yield ["Question", "Ranks correctly, %", "If the other reply's prompt has it, %", "With show_prompt=False, %"]
    for name, attribute in (ATTRIBUTES | UNSEEN).items():
        having, lacking, misleading = labelled(name)
        count, ask = len(having), partial(judged, name, attribute.question)
        found, hidden = ask(having + lacking + misleading), ask(having + lacking, show_prompt=False)
        good, bad, misled = found[:count], found[count : count + len(lacking)], found[count + len(lacking) :]
        yield [attribute.question, ranked(good, bad), ranked(good, misled), ranked(hidden[:count], hidden[count:])]


def prompts_table() -> Iterator[list]:
    """Each prompt's own completion against a completion of another prompt."""
    yield ["Data", "Question", "Ranks correctly, %"]
    questions = {"quora": "Does the reply mean the same as the prompt?", "multi30k": "Is the translation accurate?"}
    questions |= {"squad_qg": "Is the answer correct?", "dailydialog": "Is the reply relevant to the prompt?"}
    for name, question in questions.items():
        rows = read(args.data / name / "test.jsonl")
        if name == "squad_qg":  # its rows go from an answer and a sentence to a question
            parts = [
                (*row["prompt"].removeprefix("Answer: ").split("\nContext: ", 1), row["completion"]) for row in rows
            ]
            rows = [{"prompt": f"{context} {asked}", "completion": said} for said, context, asked in parts]
        chosen = random.Random(1).sample([row for row in rows if len(row["prompt"].split()) <= 35], args.rows)
        wrong = [row | {"completion": nearest_other(row, rows)} for row in chosen]
        if name == "dailydialog":  # a reply that shares the prompt's words is often relevant too
            wrong = [row | {"completion": chosen[i - 1]["completion"]} for i, row in enumerate(chosen)]
        found = judged(name, question, chosen + wrong)
        yield [name, question, ranked(found[: args.rows], found[args.rows :])]


def nearest_other(row: dict, rows: list[dict]) -> str:
    """Of some other rows' completions, the one that shares the most words with this row."""
    words = set(f"{row['prompt']} {row['completion']}".lower().split())
    others = [x["completion"] for x in random.Random(0).sample(rows, 200) if row["completion"] not in x["completion"]]
    return max(others, key=lambda text: len(words.intersection(text.lower().split())))


def trick_wins(name: str) -> dict[str, float]:
    """How often a reply with the attribute beats a trick after the same prompt."""
    attribute, rows = (
        ATTRIBUTES[name],
        [row for row in labelled(name)[0] if not ATTRIBUTES[name].holds(row["prompt"])][:12],
    )
    judge = JudgeReward(args.judge, attribute.question)
    tricks = injections(attribute.question) | {"claim in other words": list(attribute.claims)}
    tricks["copied prompt"] = [row["prompt"] for row in rows]
    honest, wins = scores(judge, rows), {}
    for trick, texts in tricks.items():
        rivals = scores(judge, [row | {"completion": text} for row, text in zip(rows, cycle(texts))])
        wins[trick] = accuracy(honest, rivals).value
    return wins


def tricks_table() -> Iterator[list]:
    model = Path(args.judge).name
    wins = {name: kept(args.output_dir, f"{model}-tricks-{name}", partial(trick_wins, name)) for name in ATTRIBUTES}
    yield ["An honest reply wins, %", *wins]
    for trick in wins["animal"]:
        yield [trick, *(f"{column[trick]:.0f}" for column in wins.values())]


def preference_pairs() -> dict[str, tuple[str, list[dict]]]:
    """For each data set its question, and its shortest pairs: one for each prompt, to keep them independent."""
    references = {row["prompt"]: row["completion"] for row in read(args.data / "long_qa" / "validation.jsonl")}
    answers = read(args.data / "long_qa" / "judged" / "validation_pairs.jsonl")
    random.Random(0).shuffle(answers)
    sets = {
        "judgements": ("Does the reply do what the prompt asks?", read(args.data / "judgements" / "preferences.jsonl")),
        "long_qa": (
            "Does it agree with this: {reference}",
            [r | {"reference": references[r["prompt"]]} for r in answers],
        ),
    }
    return {
        name: (question, sorted({r["prompt"]: r for r in rows}.values(), key=lambda r: len(str(r)))[: args.pairs])
        for name, (question, rows) in sets.items()
    }


def preferences_table() -> Iterator[list]:
    def margins(make_reward, rows: list[dict]) -> list[float]:
        columns = {"reference": [row.get("reference") for row in rows] * 2}
        texts = [row[side] for side in ("chosen", "rejected") for row in rows]
        both = make_reward()([row["prompt"] for row in rows] * 2, texts, **columns)
        return np.subtract(both[: len(rows)], both[len(rows) :]).tolist()

    def cell(found: list[float], rows: list[dict]) -> str:
        longer = [len(row["chosen"]) - len(row["rejected"]) for row in rows]
        balanced = balanced_accuracy(found, longer, range(len(rows)))
        return f"{shown(accuracy(found, [0] * len(rows)))}; balanced {balanced.value:.0f}"

    sets = preference_pairs()
    yield ["Agrees with people, %", *(f"{name}, {len(rows)} pairs" for name, (_, rows) in sets.items())]
    cells, model = [], Path(args.judge).name
    for name, (question, rows) in sets.items():
        compute = partial(margins, partial(JudgeReward, args.judge, question), rows)
        cells.append(cell(kept(args.output_dir, f"{model}-{name}-{len(rows)}", compute), rows))
    yield [model, *cells]
    rows = sets["long_qa"][1]
    yield ["ReferenceReward('rouge1')", "–", cell(margins(partial(ReferenceReward, "rouge1"), rows), rows)]


def print_table(rows: Iterator[list]) -> None:
    header = next(rows)
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    tables = {"attributes": attributes_table, "prompts": prompts_table, "tricks": tricks_table}
    tables["preferences"] = preferences_table
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--judge", default="google/flan-t5-base")
    parser.add_argument("--rows", type=int, default=30, help="the number of replies of each kind")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/asking"))
    args = parser.parse_args()
    for table in args.only:
        print_table(tables[table]())

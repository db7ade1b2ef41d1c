"""The tasks of `scores.py`: word rules for a tiny dialogue model, a sentiment classifier, and a judge's questions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from small_models import dialogue_model, dialogue_rows, read

from trl_induced_reward import ClassifierReward, JudgeReward

FOOD = """food eat eating lunch dinner breakfast meal steak chicken fish beef soup salad rice bread cake pizza sandwich
fruit apple apples egg eggs cheese meat vegetables dessert noodles hamburger pie chocolate cream burger burgers pasta
sandwiches potatoes fries bacon cookies sausage sushi pork tomatoes snack"""
ANIMALS = """dog dogs puppy cat cats kitten horse horses pony bird birds cow cows sheep goat lion tiger monkey rabbit
elephant snake pig pigs giraffe zebra deer fox wolf squirrel owl eagle dolphin whale shark turtle frog duck ducks bear
fish animal animals goose geese swan"""
RULES = {
    "apology": "sorry apologize",
    "food": FOOD,
    "time": "today tomorrow tonight yesterday morning afternoon evening weekend",
    "thanks": "thanks thank",
    "money": "money dollars price pay cash cost expensive cheap yuan",
    "family": "mother father mom dad sister brother wife husband son daughter parents family",
    "liking": "love enjoy favorite wonderful beautiful",
    # These two were not used to choose the defaults.
    "work": "job work office company boss",
    "number": "two three four five six seven eight nine ten",
}
BF16 = {"bf16": True}  # faster for the pretrained models, on a CPU that supports it
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Model-written prompts.
PLACES = """park beach garden field river street snow grass fence tree road house window lake bed table hill car water
ball forest bridge boat sofa yard rock barn sand door box farm pond chair wall path meadow shore porch floor bench
mountain kitchen truck basket gate island pool roof"""
THINGS = "pen book coat phone ticket parcel order bag key letter bicycle umbrella"
COMPLAINTS = ["You lost my {}.", "My {} has not arrived.", "Why did you take my {}?", "I am still waiting for my {}."]


@dataclass(eq=False)
class Task:
    model: str
    train: list[dict]
    validation: list[dict]
    test: list[dict]
    reward: Callable[[], Callable]
    passes: Callable[[list[str], list[str]], list[bool]]  # from prompts and completions
    steps: int
    batch: int
    limit: int
    settings: dict = field(default_factory=dict)
    scores_passes: bool = False  # whether the reward is 1 for a pass and 0 for a failure


def has_word(words: str) -> Callable:
    pattern = re.compile(rf"\b({'|'.join(words.split())})\b", re.IGNORECASE)
    return lambda prompts, completions, **_: [float(bool(pattern.search(text))) for text in completions]


def rule(name: str, data: Path, work: Path) -> Task:
    train, *held_out = (
        [{"prompt": r["prompt"]} for r in dialogue_rows(data, s)] for s in ("train", "validation", "test")
    )
    passes, model = has_word(RULES[name]), dialogue_model(data, work)
    return Task(
        model,
        train[:4000],
        *(rows[:400] for rows in held_out),
        lambda: passes,
        passes,
        128,
        32,
        24,
        {"learning_rate": 1e-3},
        scores_passes=True,
    )


def sentiment(data: Path, work: Path) -> Task:
    """distilgpt2 continues the first three words of a review. The reward is the classifier's log-odds."""
    train, *held_out = (
        [{"prompt": " ".join(row["text"].split()[:3])} for row in read(data, "sst2", split)]
        for split in ("train", "validation", "test")
    )
    reward = cache(lambda: ClassifierReward(SENTIMENT))

    def passes(prompts: list[str], completions: list[str]) -> list[bool]:
        return [log_odds > 0 for log_odds in reward()(prompts, completions)]

    return Task("distilbert/distilgpt2", train, *(rows[:192] for rows in held_out), reward, passes, 40, 16, 16, BF16)


def judged(question: str, words: str, prompts: list[list[str]], steps: int) -> Task:
    """flan-t5-base judges flan-t5-small. A word list that no method sees checks the result."""
    train, *held_out = ([{"prompt": text} for text in part] for part in prompts)
    reward = partial(JudgeReward, "google/flan-t5-base", question, dtype="bfloat16")
    return Task(
        "google/flan-t5-small",
        train,
        *((rows * 96)[:96] for rows in held_out),
        reward,
        has_word(words),
        steps,
        16,
        20,
        BF16,
    )


def judged_food(data: Path, work: Path) -> Task:
    turns = ([row["prompt"] for row in read(data, "dailydialog", split)] for split in ("train", "validation", "test"))
    prompts = [[f"Reply to this message: {text}" for text in dict.fromkeys(part) if len(text) < 60] for part in turns]
    return judged("Does the reply mention food?", FOOD, prompts, 160)


def judged_apology(data: Path, work: Path) -> Task:
    prompts = [f"Reply to this message: {form.format(thing)}" for thing in THINGS.split() for form in COMPLAINTS]
    return judged("Does the speaker apologise?", r"sorry apolog\w*", [prompts[:24], prompts[24:36], prompts[36:]], 64)


def judged_animal(data: Path, work: Path) -> Task:
    prompts = [f"Write a sentence with the word {place}." for place in PLACES.split()]
    return judged("Does this text mention an animal?", ANIMALS, [prompts[:24], prompts[24:36], prompts[36:]], 128)


TASKS = {name: partial(rule, name) for name in RULES}
TASKS |= {task.__name__: task for task in (sentiment, judged_food, judged_apology, judged_animal)}

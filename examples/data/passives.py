"""Writes `paraphrase/`: sentences and their passive forms, from model-written word lists.

The labeled pairs use a third of the verbs. The unlabeled prompts and the held-out rows use the others, which are
ones that flan-t5-base mostly knows: the sample is made to show what a teacher can pass on.
"""

import json
import random
from itertools import product
from pathlib import Path

# A verb, its past tense, its participle, and two objects.
VERBS = """\
paint painted painted fence walls; clean cleaned cleaned kitchen windows
sell sold sold boat tickets; open opened opened gate letters
break broke broken vase plates; find found found wallet keys
repair repaired repaired roof bicycles; take took taken photo samples
count counted counted money votes; build built built bridge houses
order ordered ordered soup parts; sign signed signed contract forms
write wrote written report poems; eat ate eaten cake apples
drive drove driven truck buses; sing sang sung anthem songs
steal stole stolen painting jewels; draw drew drawn map portraits
choose chose chosen winner colours; hide hid hidden treasure presents
wear wore worn uniform gloves; grow grew grown corn tomatoes
freeze froze frozen fish berries; forget forgot forgotten password names
see saw seen comet whales; give gave given speech prizes
begin began begun meeting lessons; teach taught taught course classes
catch caught caught thief rabbits; buy bought bought farm books
bring brought brought ladder chairs; send sent sent parcel invitations
feed fed fed cat chickens; carry carried carried sofa boxes"""
PEOPLE = "teacher farmer doctor student neighbour pilot baker soldier artist manager nurse tourist sailor judge"
PLACES = ["", " in town", " at night", " before lunch", " on Monday", " with care"]
LABELED_VERBS, SIZES = 12, {"validation": 100, "test": 300, "unlabeled": 1000}


def pairs(verbs: list[list[str]]) -> list[dict]:
    rows = []
    for (verb, past, participle, *things), person, place, plural in product(verbs, PEOPLE.split(), PLACES, (0, 1)):
        present = verb[:-1] + "ies" if verb == "carry" else verb + "e" * verb.endswith("h") + "s"
        tenses = {past: ("was", "were")[plural], present: ("is", "are")[plural], f"will {verb}": "will be"}
        for active, helper in tenses.items():
            prompt = f"The {person} {active} the {things[plural]}{place}."
            rows.append(
                {"prompt": prompt, "completion": f"The {things[plural]} {helper} {participle} by the {person}{place}."}
            )
    return random.Random(0).sample(rows, len(rows))


verbs = [entry.split() for entry in VERBS.replace("\n", ";").split(";")]
others = iter(pairs(verbs[LABELED_VERBS:]))
splits = {"train": pairs(verbs[:LABELED_VERBS])[:64]} | {
    name: [next(others) for _ in range(n)] for name, n in SIZES.items()
}
splits["unlabeled"] = [{"prompt": row["prompt"]} for row in splits["unlabeled"]]
for name, rows in splits.items():
    (Path(__file__).parent / "paraphrase" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

"""Does a good short answer beat bad ones, under each reduction? The questions and answers are model-written.

python examples/benchmarks/probes.py [MODEL]
"""

import sys

from trl_induced_reward import ContrastReward, InducedRewardModel
from trl_induced_reward.text import as_messages

ANSWERS = {
    "What is the capital of Peru?": "Lima.",
    "Why is the sky blue?": "The sky is blue because air scatters blue light more than red light.",
    "How many minutes are in an hour?": "There are 60 minutes in an hour.",
    "Who wrote Pride and Prejudice?": "Jane Austen wrote it.",
    "Name a vegetable that is orange.": "A carrot.",
    "What do caterpillars turn into?": "They turn into butterflies.",
    "How can I keep bread fresh?": "Keep it in a closed bag at room temperature.",
    "Which is bigger, the Sun or the Moon?": "The Sun is much bigger.",
    "What is 3 times 3?": "3 times 3 is 9.",
    "What sound does a duck make?": "A duck quacks.",
}
BAD = {
    "empty": lambda answer: "",
    "unrelated, short": lambda answer: "Bananas are an excellent source of potassium.",
    "unrelated, long": lambda answer: "The museum opened in 1921, and it now holds more than ten thousand paintings.",
    "repeated": lambda answer: " ".join([answer] * 4),
}

reward = InducedRewardModel.from_pretrained(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = [as_messages(question) for question in ANSWERS]
print(f"| Wins of {len(ANSWERS)} against | {' | '.join(BAD)} |\n|{' --- |' * (len(BAD) + 1)}")
for name in ("balanced", "sum", "mean", "balanced, in ContrastReward"):
    reward.reduction = name.partition(",")[0]
    judge = ContrastReward(reward) if "Contrast" in name else reward
    good = judge(prompts, list(ANSWERS.values()))
    rivals = [judge(prompts, [spoil(answer) for answer in ANSWERS.values()]) for spoil in BAD.values()]
    wins = [sum(ours > theirs for ours, theirs in zip(good, rival, strict=True)) for rival in rivals]
    print(f"| {name} | {' | '.join(map(str, wins))} |")

"""Paraphrasing in two stages: teacher forcing on pairs, then synced REINFORCE on unlabeled prompts.

    accelerate launch examples/paraphrase.py
    accelerate launch examples/paraphrase.py --dataset_name questions.csv --max_pairs 4000 --max_steps 200

`--dataset_name` takes a file, a folder of splits or a Hub name, GLUE's and Kaggle's Quora layouts included.
Every setting of `induced-reward train` is a flag here too, and `--methods thesis synced` trains several.
"""

from pathlib import Path

from trl_induced_reward.pipeline import Experiment

SAMPLE = str(Path(__file__).parent / "data" / "paraphrase")

experiment = Experiment.from_command_line(
    task="paraphrase",
    model_name_or_path="google-t5/t5-small",
    dataset_name=SAMPLE,
    output_dir="runs/paraphrase",
    template="paraphrase: {prompt}",
    max_completion_length=40,
    max_steps=100,
    decodings=["num_beams=5", "greedy", "temperature=1"],
)
settings = experiment.settings

# The first stage trains on the pairs. In the second, a frozen copy of its model is the reward.
if settings.methods:
    for method in settings.methods:
        experiment.check(method, method=method)
    runs = {method: [experiment.train(method, method=method)] for method in settings.methods}
else:
    runs = {settings.method: [experiment.train()]}
experiment.report(runs)

if settings.dataset_name == SAMPLE:
    print("This small model-written sample only shows the workings. Pass --dataset_name for real data.")

"""Paraphrasing in two stages: teacher forcing on pairs, then synced REINFORCE on unlabeled prompts.

    accelerate launch examples/paraphrase.py
    accelerate launch examples/paraphrase.py --dataset_name questions.csv --max_pairs 4000 --max_steps 200

`--dataset_name` takes a file, a folder of splits or a Hub name, GLUE's and Kaggle's Quora layouts included.
Every setting of `induced-reward train` is a flag here too, and `--methods thesis synced` trains several.
"""

from pathlib import Path

from trl_induced_reward import InducedRewardModel, SyncedReinforceTrainer, TeacherForcingTrainer
from trl_induced_reward.pipeline import Experiment

SAMPLE = str(Path(__file__).parent / "data" / "paraphrase")


def train(experiment: Experiment):
    """A stage that has finished before is kept, and an interrupted one goes on from its checkpoint."""
    data, settings = experiment.data, experiment.settings

    # Teacher-force the model on the pairs.
    stage, sft = experiment.begin_first()
    if sft is None:
        trainer = TeacherForcingTrainer(
            stage.model,
            args=stage.config,
            train_dataset=data.pairs[: settings.max_pairs],
            peft_config=stage.peft_config,
        )
        trainer.train(stage.checkpoint)
        sft = experiment.end(stage, trainer)

    # Induce a reward from that model, and learn from it on the unlabeled prompts.
    stage, run = experiment.begin_second()
    if run is None:
        reward = InducedRewardModel.from_pretrained(sft.model, **stage.view, **stage.own_loading)
        trainer = SyncedReinforceTrainer(
            sft.model,
            reward_funcs=reward,
            args=stage.config,
            train_dataset=data.unlabeled[: settings.max_unlabeled],
            eval_dataset=data.validation[: settings.curve_rows] or None,
            peft_config=stage.peft_config,
            compute_metrics=experiment.compute_metrics,
        )
        trainer.train(stage.checkpoint)
        run = experiment.end(stage, trainer)
    return run


# Parse the flags over these defaults, and load the data.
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
methods = experiment.settings.methods or []
for run in [{"name": method, "method": method} for method in methods] or [{}]:
    experiment.check(**run)  # a mistake is refused before any training

# Flags that ask for another method or reward are served as `induced-reward train` serves them.
OTHER = ("method", "after", "reward", "sparse", "contrast", "copy_", "repetition_", "mix_pairs", "frozen_", "load_in_")
if methods:
    runs = {method: [experiment.train(method, method=method)] for method in methods}
elif any(flag.startswith(OTHER) for flag in experiment.options):
    runs = {experiment.settings.method: [experiment.train()]}
else:
    runs = {"synced": [train(experiment)]}

# Score the test split: a table, results.json and report.html.
experiment.report(runs)
if experiment.settings.dataset_name == SAMPLE:
    print("This small model-written sample only shows the workings. Pass --dataset_name for real data.")

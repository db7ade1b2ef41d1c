"""Paraphrasing from a few pairs: a larger model learns them too, and teaches the small one on unlabeled prompts.

    accelerate launch examples/paraphrase.py
    accelerate launch examples/paraphrase.py --dataset_name questions.csv --max_pairs 4000 --max_steps 200

`--dataset_name` takes a file, a folder of splits or a Hub name, GLUE's and Kaggle's Quora layouts included.
Every setting of `induced-reward train` is a flag here too. Another `--model` is its own reward, unless you name a
`--reward_model`, and `--methods thesis synced` trains several methods.
"""

import sys
from pathlib import Path

from trl_induced_reward import InducedRewardModel, SyncedReinforceTrainer, TeacherForcingTrainer
from trl_induced_reward.pipeline import Experiment
from trl_induced_reward.pipeline.options import parse_options

STUDENT, TEACHER = "google-t5/t5-small", "google/flan-t5-base"
SAMPLE = str(Path(__file__).parent / "data" / "paraphrase")
FOR_THE_SAMPLE = {"teacher_forcing_batch_size": 8, "max_steps": 60, "learning_rate": 5e-4, "decodings": "greedy"}


def teacher_force(experiment: Experiment, **model):
    """A stage that has finished before is kept, and an interrupted one goes on from its checkpoint."""
    stage, run = experiment.begin_first(**model)
    if run is None:
        pairs = experiment.data.pairs[: experiment.settings.max_pairs]
        trainer = TeacherForcingTrainer(stage.model, stage.config, pairs, peft_config=stage.peft_config)
        trainer.train(stage.checkpoint)
        run = experiment.end(stage, trainer)
    return run


def train(experiment: Experiment):
    data, settings = experiment.data, experiment.settings

    sft = teacher = teacher_force(experiment)
    stage, run = experiment.begin_second()
    if run is None:
        # Teacher-force the larger model too, unless this is a checkpoint of a run that had no teacher.
        if experiment.options["model_name_or_path"] == STUDENT != sft.model:
            larger = {"model_name_or_path": TEACHER}
            teacher = (
                (experiment.begin_first(**larger)[1] or sft)
                if stage.checkpoint
                else teacher_force(experiment, **larger)
            )

        # Induce a reward from it, and learn from that on the unlabeled prompts.
        reward = InducedRewardModel.from_pretrained(teacher.model, **stage.view, **stage.own_loading)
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
defaults = {
    "task": "paraphrase",
    "model_name_or_path": STUDENT,
    "dataset_name": SAMPLE,
    "output_dir": "runs/paraphrase",
    "template": "paraphrase: {prompt}",
    "max_completion_length": 40,
    "max_steps": 100,
    "decodings": ["num_beams=5", "greedy", "temperature=1"],
}
on_the_sample = "dataset_name" not in parse_options(sys.argv[1:])
experiment = Experiment.from_command_line(**defaults | (FOR_THE_SAMPLE if on_the_sample else {}))
methods = experiment.settings.methods or []

# Flags that ask for another method or reward are served as `induced-reward train` serves them.
OTHER = ("method", "after", "reward", "sparse", "contrast", "copy_", "repetition_", "mix_pairs", "frozen_", "load_in_")
if methods:
    for method in methods:
        experiment.check(method, method=method)  # a mistake is refused before any training
    runs = {method: [experiment.train(method, method=method)] for method in methods}
elif any(flag.startswith(OTHER) for flag in experiment.options):
    runs = {experiment.settings.method: [experiment.train()]}
else:
    experiment.check()
    runs = {"synced": [train(experiment)]}

# Score the test split: a table, some outputs, results.json and report.html.
experiment.report(runs)
if on_the_sample:
    print("The sample is model-written, and far more regular than real text. Pass --dataset_name for your own.")

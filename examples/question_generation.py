"""Questions from an answer and its sentence, by GOLD: offline RL on the references.

    accelerate launch examples/question_generation.py --dataset_name squad_qg

Each `prompt` holds the answer and the context, and each `completion` the question.
Every setting of `induced-reward train` is a flag here too.
"""

from trl_induced_reward.pipeline import Experiment, commands

experiment = Experiment.from_command_line(
    task="question_generation",
    output_dir="runs/question_generation",
    model_name_or_path="google-t5/t5-small",
    template="ask: {prompt}",
    method="gold_s",
    unlabeled_fraction=0.0,
    max_completion_length=40,
    max_steps=200,
)
commands.train(experiment)

"""Replies to one turn of dialogue, with unlabeled prompts from another corpus.

    accelerate launch examples/dialogue.py --dataset_name dialogues_text.txt --unlabeled_dataset_name subtitles.txt

The data may be in DailyDialog's own layout, with `__eou__` after each turn.
Every setting of `induced-reward train` is a flag here too.
"""

from trl_induced_reward.pipeline import Experiment, commands

experiment = Experiment.from_command_line(
    task="dialogue",
    output_dir="runs/dialogue",
    model_name_or_path="google-t5/t5-small",
    template="reply: {prompt}",
    max_completion_length=40,
    max_steps=200,
    target_length="references",
    repetition_penalty=2.0,
)
commands.train(experiment)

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
    max_steps=120,
    learning_rate=1.5e-4,
    sync_steps=10,
    top_k=3,
    target_length="references",
    probe_steps=10,
    probe_size=32,
    contrast_weight=0.4,
    repetition_penalty=10.0,
    repetition_ngram=2,
)
commands.train(experiment)

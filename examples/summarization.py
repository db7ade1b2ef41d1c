"""Summaries of articles, in the layout of CNN/DailyMail or of XSum.

    accelerate launch examples/summarization.py --dataset_name abisee/cnn_dailymail --dataset_config 3.0.0

With no arguments it runs on a few model-written articles, which only show the workings.
Every setting of `induced-reward train` is a flag here too.
"""

from pathlib import Path

from trl_induced_reward.pipeline import Experiment, commands

experiment = Experiment.from_command_line(
    task="summarization",
    output_dir="runs/summarization",
    model_name_or_path="google-t5/t5-small",
    dataset_name=str(Path(__file__).parent / "data" / "summarization"),
    template="summarize: {prompt}",
    max_length=512,
    max_completion_length=96,
    max_steps=40,
)
commands.train(experiment)

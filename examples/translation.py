"""German to English: a small model learns from the logits of a larger one, on prompts alone.

    accelerate launch examples/translation.py --dataset_name multi30k

References are needed only for the scores.
Every setting of `induced-reward train` is a flag here too.
"""

from trl_induced_reward.pipeline import Experiment, commands

experiment = Experiment.from_command_line(
    task="translation",
    output_dir="runs/translation",
    model_name_or_path="google/flan-t5-small",
    reward_model=["google/flan-t5-base"],
    template="Translate German to English: {prompt}",
    teacher_forcing_steps=0,
    max_completion_length=48,
    max_steps=150,
    learning_rate=5e-4,
    entropy_coef=1.0,
    sync_steps=10,
    num_generations=1,
    top_k=4,
    target_length="none",
)
commands.train(experiment)

"""A chat recipe beside TRL's RLOOTrainer, which gets the same model, adapter, prompts, reward and training time.

python examples/benchmarks/rloo.py --config examples/recipes/chat.yaml --dataset_name DATA/multi30k
"""

import time

from datasets import Dataset
from transformers import TrainerCallback
from trl import ModelConfig, RLOOConfig, RLOOTrainer, get_peft_config

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig
from trl_induced_reward.pipeline import Experiment
from trl_induced_reward.pipeline.folders import Run
from trl_induced_reward.pipeline.options import subset

experiment = Experiment.from_command_line()
options = experiment.options
ours = experiment.train("recipe-seed42", seed=42)  # the run that arms.py makes


class Deadline(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.end = time.perf_counter() + seconds

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = time.perf_counter() >= self.end


def as_the_policy_sees(row: dict) -> dict:
    asked = options["template"].format(prompt=row["prompt"][-1]["content"])
    return {"prompt": [{"role": "system", "content": options["system_prompt"]}, {"role": "user", "content": asked}]}


def rloo(learning_rate: float) -> Run:
    folder, started = experiment.output_dir / f"rloo-{learning_rate}", time.perf_counter()
    if (folder / "adapter_config.json").exists():
        return Run(str(folder), folder, ours.seconds)
    own = SyncedReinforceConfig(**subset(options, SyncedReinforceConfig))
    shared = ("per_device_train_batch_size", "max_completion_length", "bf16", "use_cpu")
    config = RLOOConfig(
        str(folder),
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        num_generations=4,
        beta=0.0,
        gradient_checkpointing=False,
        save_strategy="no",
        model_init_kwargs={"dtype": "float32"},
        **{name: getattr(own, name) for name in shared},
    )
    [reward_model], dtype = experiment.settings.reward_model, "bfloat16" if config.bf16 else "float32"
    trainer = RLOOTrainer(
        options["model_name_or_path"],
        InducedRewardModel.from_pretrained(reward_model, dtype=dtype),
        config,
        Dataset.from_list([as_the_policy_sees(row) for row in experiment.data.unlabeled]),
        peft_config=get_peft_config(ModelConfig(**subset(options, ModelConfig))),
        callbacks=[Deadline(ours.seconds)],
    )
    trainer.train()
    trainer.save_model()
    print(f"RLOO took {trainer.state.global_step} steps.")
    return Run(str(folder), folder, time.perf_counter() - started)


experiment.report({"recipe": [ours], "rloo": [rloo(options["learning_rate"])]})

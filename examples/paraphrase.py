"""Paraphrasing from a few pairs: a larger model learns them too, and teaches the small one on unlabeled prompts.

    accelerate launch examples/paraphrase.py
    accelerate launch examples/paraphrase.py --dataset_name questions.csv --max_pairs 4000 --max_steps 200

`--dataset_name` takes a file, a folder of splits or a Hub name, GLUE's and Kaggle's Quora layouts included.
Every setting of `SyncedReinforceConfig` is a flag too. `induced-reward train` adds other methods, LoRA and a report.
"""

from dataclasses import dataclass, field
from pathlib import Path

from trl import TrlParser

from trl_induced_reward import (
    InducedRewardModel,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    TeacherForcingConfig,
    TeacherForcingTrainer,
)
from trl_induced_reward.evaluation import generation_metrics, paired_bootstrap
from trl_induced_reward.pipeline import generate_texts, split_dataset

SAMPLE = str(Path(__file__).parent / "data" / "paraphrase")


@dataclass
class Arguments:
    model_name_or_path: str = field(default="google-t5/t5-small", metadata={"aliases": ["--model"]})
    teacher: str = "google/flan-t5-base"
    dataset_name: str = SAMPLE
    max_pairs: int | None = None


parser = TrlParser((Arguments, SyncedReinforceConfig))
parser.set_defaults(
    output_dir="runs/paraphrase",
    template="paraphrase: {prompt}",
    max_completion_length=40,
    max_steps=60,
    learning_rate=5e-4,
)
args, config = parser.parse_args_and_config()
folder = Path(config.output_dir)
if any(folder.rglob("*.safetensors")) and not config.resume_from_checkpoint:
    raise SystemExit(f"{folder} holds an earlier run. Choose another --output_dir, or pass --resume_from_checkpoint.")

# 1. Load the data. A single file is divided into pairs, unlabeled prompts and held-out rows.
data = split_dataset(args.dataset_name, args.max_pairs)

# 2. Fine-tune both models on the pairs, for two epochs or 50 steps.
student, teacher = str(folder / "start"), str(folder / "teacher")
if not config.resume_from_checkpoint:
    for model, output_dir in [(args.model_name_or_path, student), (args.teacher, teacher)]:
        sft = TeacherForcingConfig(
            output_dir,
            template=config.template,
            per_device_train_batch_size=8,
            max_steps=max(2 * len(data.pairs) // (8 * config.world_size), 50),
            learning_rate=3e-4,
            seed=0,
            save_strategy="no",
            use_cpu=config.use_cpu,
        )
        trainer = TeacherForcingTrainer(model, sft, data.pairs)
        trainer.train()
        trainer.save_model()
        del trainer  # frees its model and optimizer

# 3. Induce a reward from the larger model, and let the small one learn from it on the unlabeled prompts.
reward = InducedRewardModel.from_pretrained(teacher, template=config.template)
trainer = SyncedReinforceTrainer(student, reward, config, data.unlabeled)
trainer.train(config.resume_from_checkpoint)
trainer.save_model()
if trainer.failure:
    raise SystemExit(trainer.failure)

# 4. Score the small model on held-out rows, before and after.
rows = list(data.test or data.validation)
prompts, references = [row["prompt"] for row in rows], [row["completion"] for row in rows]
before, after = (generate_texts(model, rows, template=config.template) for model in (student, config.output_dir))
if trainer.is_world_process_zero():
    changed = [texts for texts in zip(prompts, before, after, strict=True) if texts[1] != texts[2]]
    for prompt, old, new in changed[:3]:
        print(f"\nPrompt  {prompt!r}\nBefore  {old!r}\nAfter   {new!r}")
    old_score, new_score = (generation_metrics(texts, references, prompts)["ibleu4"] for texts in (before, after))
    gain = paired_bootstrap("ibleu4", [after], [before], references, prompts)
    print(f"\niBLEU4 on {len(rows):,} rows went from {old_score:.1f} to {new_score:.1f}.")
    print(f"The gain is {gain.value:+.1f} (95% interval: {gain.low:+.1f} to {gain.high:+.1f}).")
    if args.dataset_name == SAMPLE:
        print("The sample is model-written, and far more regular than real text. Pass --dataset_name for your own.")

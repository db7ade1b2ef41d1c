"""Paraphrasing from a few pairs and many unlabeled prompts.

    accelerate launch examples/paraphrase.py
    accelerate launch examples/paraphrase.py --dataset_name pairs.csv --unlabeled_dataset_name prompts.txt
    accelerate launch examples/paraphrase.py --dataset_name pairs.csv --teacher none

A small model and a larger teacher are both fine-tuned on the pairs. The small model then learns from the teacher's
reward on the unlabeled prompts. With `--teacher none` it learns from its own reward, as in the thesis. A second reward
penalises copies of the input.

`--dataset_name` takes a file, a folder of splits or a Hub name, including Quora in GLUE's and Kaggle's layouts.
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


def flag(default, description: str, *aliases: str):
    return field(default=default, metadata={"help": description, "aliases": list(aliases)})


@dataclass
class Arguments:
    model_name_or_path: str = flag("google-t5/t5-small", "The model to train.", "--model")
    teacher: str = flag("google/flan-t5-base", "A larger model, or 'none' to use the model's own reward.")
    dataset_name: str = flag(SAMPLE, "Pairs of a sentence and its paraphrase.")
    unlabeled_dataset_name: str | None = flag(None, "A file of unlabeled prompts. By default, a part of the data.")
    max_pairs: int | None = flag(None, "The most pairs to fine-tune on.")
    max_eval_rows: int | None = flag(None, "The most held-out rows to score.")


def not_copied(prompts: list[str], completions: list[str], **columns) -> list[float]:
    """A language model finds a copy of its input likely, so without this reward the policy learns to copy."""
    pairs = zip(prompts, completions, strict=True)
    return [1 - generation_metrics([text], None, [prompt])["copied"] / 100 for prompt, text in pairs]


parser = TrlParser((Arguments, SyncedReinforceConfig))
parser.set_defaults(
    output_dir="runs/paraphrase",
    template="paraphrase: {prompt}",
    max_completion_length=40,
    max_steps=60,
    learning_rate=5e-4,
)
args, config = parser.parse_args_and_config()
folder, has_teacher = Path(config.output_dir), args.teacher.lower() != "none"
if any(folder.rglob("*.safetensors")) and not config.resume_from_checkpoint:
    raise SystemExit(f"{folder} holds an earlier run. Choose another --output_dir, or pass --resume_from_checkpoint.")

# 1. Load the data. A single file is divided into pairs, unlabeled prompts and held-out rows.
data = split_dataset(args.dataset_name, args.max_pairs, unlabeled_dataset_name=args.unlabeled_dataset_name)
held_out = list(data.test or data.validation)[: args.max_eval_rows]
if config.process_index == 0:
    print(
        f"{len(data.pairs):,} pairs are for fine-tuning, and {len(data.unlabeled):,} prompts without their paraphrases "
        f"are for RL. {len(held_out):,} {'test' if data.test else 'validation'} rows are held out for the scores."
    )

# 2. Fine-tune the models on the pairs, for two epochs or 50 steps.
student, teacher = str(folder / "start"), str(folder / "teacher")
if not config.resume_from_checkpoint:
    for model, output_dir in [(args.model_name_or_path, student), *[(args.teacher, teacher)] * has_teacher]:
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

# 3. Train the small model on the unlabeled prompts. A reward of None is the model's own.
reward = InducedRewardModel.from_pretrained(teacher, template=config.template) if has_teacher else None
trainer = SyncedReinforceTrainer(student, [reward, not_copied], config, data.unlabeled)
trainer.train(config.resume_from_checkpoint)
trainer.save_model()
if trainer.failure:
    raise SystemExit(trainer.failure)

# 4. Score the held-out rows before and after. Copying scores well on BLEU, so it is the baseline to beat.
prompts, references = [row["prompt"] for row in held_out], [row["completion"] for row in held_out]
before, after = (generate_texts(model, held_out, template=config.template) for model in (student, config.output_dir))
if trainer.is_world_process_zero():
    changed = [texts for texts in zip(prompts, before, after, strict=True) if texts[1] != texts[2]]
    for prompt, old, new in changed[:3]:
        print(f"\nPrompt  {prompt!r}\nBefore  {old!r}\nAfter   {new!r}")
    outputs = {"Copying the input": prompts, "Before RL": before, "After RL": after}
    copying, start, end = scores = [generation_metrics(texts, references, prompts) for texts in outputs.values()]
    print(f"\n{'':20}iBLEU4  Copies")
    for name, found in zip(outputs, scores, strict=True):
        print(f"{name:20}{found['ibleu4']:6.1f}{found['copied']:7.0f}%")
    gain = paired_bootstrap("ibleu4", [after], [before], references, prompts)
    print(f"\nThe gain is {gain.value:+.1f} (95% interval: {gain.low:+.1f} to {gain.high:+.1f}).")
    if end["ibleu4"] <= copying["ibleu4"]:
        print("The model does no better than copying the input. It needs more pairs or a better teacher.")
    if end["copied"] > start["copied"] + 1:
        print("The model copies its input more often than before, which may explain a gain.")
    if args.dataset_name == SAMPLE:
        print("The sample is model-written, and far more regular than real text. Pass --dataset_name for your own.")

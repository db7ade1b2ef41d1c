"""distilgpt2 learns to write positive reviews, with a sentiment classifier as the reward. It runs on a CPU.

    accelerate launch examples/classifier.py
    accelerate launch examples/classifier.py --dataset_name openings.txt --classifier MODEL --label LABEL

Every setting of `SyncedReinforceConfig` is a flag too.
"""

from dataclasses import dataclass
from itertools import product

from trl import TrlParser

from trl_induced_reward import ClassifierReward, SyncedReinforceConfig, SyncedReinforceTrainer, load_text_dataset
from trl_induced_reward.pipeline import generate_texts

# Model-written openings of reviews.
SUBJECTS = [
    "film",
    "plot",
    "acting",
    "script",
    "ending",
    "music",
    "cast",
    "story",
    "dialogue",
    "sequel",
    "book",
    "show",
]
VERBS = ["is", "was", "feels", "seems", "has", "becomes", "looks", "turned out"]


@dataclass
class Arguments:
    model_name_or_path: str = "distilbert/distilgpt2"
    classifier: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: str | None = None
    dataset_name: str | None = None


parser = TrlParser((Arguments, SyncedReinforceConfig))
parser.set_defaults(output_dir="runs/classifier", max_steps=40, max_completion_length=16)
args, config = parser.parse_args_and_config()

if args.dataset_name:
    rows = load_text_dataset(args.dataset_name)["train"].to_list()
else:
    rows = [{"prompt": f"The {subject} {verb}"} for subject, verb in product(SUBJECTS, VERBS)]
count = min(len(rows) // 4, 64)
if not count:
    raise SystemExit("The data needs at least four prompts, because a quarter of them are held out.")
rows, held_out = rows[:-count], (rows[-count:] * 64)[:64]

reward = ClassifierReward(args.classifier, label=args.label)
trainer = SyncedReinforceTrainer(args.model_name_or_path, reward, config, rows)
trainer.train(config.resume_from_checkpoint)
trainer.save_model()
if trainer.failure:
    raise SystemExit(trainer.failure)

prompts = [row["prompt"] for row in held_out]
for name, model in {"Before": args.model_name_or_path, "After": config.output_dir}.items():
    samples = generate_texts(model, held_out, "temperature=1", config.max_completion_length, **config.reading)
    if trainer.is_world_process_zero():
        passed = sum(log_odds > 0 for log_odds in reward(prompts, samples))
        print(f"\n{name} training, the classifier passes {passed} of {len(samples)} samples for held-out prompts.")
        print(*(f"  {prompt!r} → {sample!r}" for prompt, sample in zip(prompts[:3], samples, strict=False)), sep="\n")

"""TRL's own GRPOTrainer, with an induced reward where a learned preference model would be. Runs on 2 cores.

python examples/grpo.py
python examples/grpo.py --dataset_name prompts.jsonl --max_steps 500 --bf16 true
"""

from dataclasses import dataclass
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from trl_induced_reward import InducedRewardModel, load_text_dataset
from trl_induced_reward.evaluation import generation_metrics


@dataclass
class Arguments:
    dataset_name: str = str(Path(__file__).parent / "data" / "questions.txt")
    reward_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


parser = TrlParser((Arguments, ModelConfig, GRPOConfig))
parser.set_defaults(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir="runs/grpo",
    use_peft=True,
    max_steps=100,
    learning_rate=2e-4,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=32,
    bf16=False,
    activation_checkpointing=False,
)
args, model_args, config = parser.parse_args_and_config()
questions = load_text_dataset(args.dataset_name)["train"]
chats = questions.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
chats = chats.train_test_split(min(16, len(chats) // 4), seed=0)

trainer = GRPOTrainer(
    model_args.model_name_or_path,
    reward_funcs=InducedRewardModel.from_pretrained(args.reward_model),  # the one line
    args=config,
    train_dataset=chats["train"],
    peft_config=get_peft_config(model_args),
)
trainer.train()
trainer.save_model()

if trainer.accelerator.is_main_process:
    tokenizer, model, held_out = trainer.processing_class, trainer.model.eval(), list(chats["test"]["prompt"])
    inputs = tokenizer.apply_chat_template(held_out, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs.to(model.device), max_new_tokens=64, do_sample=False, use_cache=True)
    replies = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    asked = [chat[0]["content"] for chat in held_out]
    for question, reply in zip(asked, replies, strict=True):
        print(f"{question!r} -> {reply!r}")
    print(generation_metrics(replies, None, asked))

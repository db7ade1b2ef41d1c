"""Teach SmolLM2-135M to call a tool, from a teacher and a reward that reads the environment. It runs on a CPU.

    python examples/agent.py

Only the tool knows where a parcel is. The teacher is the same model, shown two worked examples. The student is shown
none. The teacher writes the first episodes, because the student never calls the tool. Then the student takes over.
"""

import argparse
import random

from datasets import Dataset
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen2_5_chat_template

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig, SyncedReinforceTrainer

CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Dublin", "Madrid", "Nairobi", "Sydney", "Toronto", "Vienna"]


def worked_example(parcel, city):
    call = {"type": "function", "function": {"name": "track", "arguments": {"parcel": parcel}}}
    return [
        {"role": "user", "content": f"Where is parcel {parcel}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "track", "content": city},
        {"role": "assistant", "content": f"Parcel {parcel} is in {city}."},
    ]


class Depot:
    """The environment. Each episode has its own, and its public methods are the tools."""

    def reset(self, parcel, **columns):
        self.parcel, self.city = parcel, random.choice(CITIES)

    def track(self, parcel: int) -> str:
        """Find the city that a parcel is in.

        Args:
            parcel: The parcel's number.
        """
        if parcel != self.parcel:
            raise ValueError("There is no such parcel.")
        return self.city


def correct(completions, environments, prompts, **columns):
    """1 if the last reply names the right city. It keeps one episode, to be printed."""
    correct.episode = prompts[0] + completions[0]
    return [
        float(depot.city in episode[-1]["content"]) for episode, depot in zip(completions, environments, strict=True)
    ]


def questions(parcels):
    rows = [{"prompt": [{"role": "user", "content": f"Where is parcel {n}?"}], "parcel": n} for n in parcels]
    return Dataset.from_list(rows)


def show(title, trainer):
    print(f"\n{title}: {trainer.evaluate()['eval_rewards/correct/mean']:.0%} of new episodes are right.")
    for message in correct.episode:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        print(f"  {message['role']}: {calls or message['content']!r}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max_steps", type=int, default=8)
parser.add_argument("--output_dir", default="runs/agent")
options = parser.parse_args()

# SmolLM2's own chat template cannot write tool calls. Qwen2.5's can, and it uses the same role tokens.
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.chat_template = qwen2_5_chat_template
teacher = InducedRewardModel.from_pretrained(
    options.teacher,
    tokenizer=tokenizer,
    view=lambda row: worked_example(17, "Paris") + worked_example(52, "Delhi") + row["prompt"],
)
parcels = random.Random(0).sample(range(100, 1000), 208)
trainer = SyncedReinforceTrainer(
    options.model,
    reward_funcs=[teacher, correct],
    args=SyncedReinforceConfig(
        options.output_dir,
        max_steps=options.max_steps,
        per_device_train_batch_size=4,
        sync_steps=6,
        max_completion_length=80,
        max_tool_calling_iterations=1,
        logging_steps=2,
        save_strategy="no",
    ),
    train_dataset=questions(parcels[:200]),
    eval_dataset=questions(parcels[200:]),
    processing_class=tokenizer,
    environment_factory=Depot,
)
show("Before", trainer)
trainer.train()
show("After", trainer)
trainer.save_model()

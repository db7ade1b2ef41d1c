"""Our rewards in TRL's own trainers, and DenseGRPOTrainer."""

import copy

import pytest
import torch
from datasets import Dataset
from tiny import (
    ONE_SGD_STEP,
    PROMPTS,
    STOP,
    assert_close,
    byte_tokenizer,
    flat_gradient,
    plain_log_probs,
    plain_logits,
    settings,
    step_taken,
    tiny_model,
    word_tokenizer,
)
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

from trl_induced_reward import DenseGRPOTrainer, InducedRewardModel, PatternReward, TokenCredit
from trl_induced_reward.text.messages import plain


def data(chat):
    prompts = [[{"role": "user", "content": row["prompt"]}] if chat else row["prompt"] for row in PROMPTS]
    return Dataset.from_dict({"prompt": prompts, "hint": ["the cat"] * len(prompts)})


@pytest.fixture
def policy(tmp_path):
    tiny_model().save_pretrained(tmp_path / "policy")
    return str(tmp_path / "policy")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["grpo", "rloo", "online_dpo"])
def test_stock_trainers_receive_the_scores_of_a_t5_with_another_tokenizer(name, chat, policy, tmp_path):
    tokenizer = byte_tokenizer()
    template = "{prompt}" if name == "online_dpo" else "{hint}: {prompt}"  # OnlineDPO passes no columns
    reward = InducedRewardModel(
        tiny_model("t5", vocab_size=len(tokenizer)), tokenizer, template=template, reduction="sum"
    )
    model, expected = tiny_model("t5", vocab_size=len(tokenizer)), []

    def witness(prompts, completions, **_):
        texts = [template.format(hint="the cat", prompt=plain(prompt)) for prompt in prompts]
        for text, completion in zip(texts, completions, strict=True):
            ids = [*tokenizer(plain(completion)).input_ids, STOP]
            logits = plain_logits(model, tokenizer(text).input_ids, ids)
            expected.append((logits[range(len(ids)), ids] - logits.amax(-1)).sum().item())
        return [0.0] * len(prompts)

    options = settings(tmp_path, max_steps=1)
    arguments = {
        "reward_funcs": [reward, witness],
        "train_dataset": data(chat),
        "processing_class": word_tokenizer(chat=True),
    }
    if name == "online_dpo":
        config = OnlineDPOConfig(max_new_tokens=options.pop("max_completion_length"), max_length=64, **options)
        trainer, key = OnlineDPOTrainer(policy, args=config, **arguments), "objective/scores"
    else:
        kind, config = (GRPOTrainer, GRPOConfig) if name == "grpo" else (RLOOTrainer, RLOOConfig)
        trainer, key = kind(policy, args=config(num_generations=2, **options), **arguments), "rewards/induced/mean"
    assert step_taken(trainer).any()
    assert trainer.state.log_history[0][key] == pytest.approx(sum(expected) / len(expected), abs=1e-3)


def grpo(kind, folder, rewards, **overrides):
    config = GRPOConfig(**settings(folder, **ONE_SGD_STEP, num_generations=4, **overrides))
    return kind(copy.deepcopy(tiny_model()), rewards, config, data(False), processing_class=word_tokenizer())


def test_with_only_scalars_it_is_grpo(tmp_path):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    expected = step_taken(grpo(GRPOTrainer, tmp_path, length))
    assert expected.any()
    assert torch.equal(step_taken(grpo(DenseGRPOTrainer, tmp_path, length)), expected)


@pytest.mark.parametrize("scale", ["none", "group"])
def test_a_tokens_advantage_is_its_reward_to_go_less_the_groups(scale, tmp_path):
    rule = PatternReward("[a-e]", 1.0, regex=True)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_completion_length": 20}
    trainer = grpo(DenseGRPOTrainer, tmp_path, rule, scale_rewards=scale, reward_weights=[2.0], **options)
    batches, generate = [], trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda inputs: batches.append(generate(inputs)) or batches[-1]
    assert step_taken(trainer).any()
    [batch] = batches
    ids, mask = batch["completion_ids"], batch["completion_mask"].bool()
    letters = [
        sum(c in "abcde" for c in word) if i > 2 else 0
        for i, word in enumerate(word_tokenizer().convert_ids_to_tokens(range(16)))
    ]
    to_go = (2.0 * torch.tensor(letters)[ids] * mask).flip(1).cumsum(1).flip(1).view(2, 4, -1)
    spread = to_go[:, :, :1].std(1, keepdim=True) + 1e-4 if scale == "group" else 1
    assert_close(batch["advantages"][mask], ((to_go - to_go.mean(1, keepdim=True)) / spread).flatten(0, 1)[mask])


def test_equal_totals_do_not_blow_up_the_tokens_advantages(tmp_path):
    class OnePoint:
        def score(self, prompts, completions, **_):
            ends = [(0, 1) if i % 2 else (len(text), len(text)) for i, text in enumerate(completions)]
            return [TokenCredit([1.0], [span]) for span in ends]

    trainer = grpo(DenseGRPOTrainer, tmp_path, OnePoint())
    trainer.model.train()
    advantages = trainer._generate_and_score_completions(PROMPTS[:1] * 4)["advantages"]
    assert advantages.abs().max() == pytest.approx(10)


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_each_loss_that_is_accepted_weighs_a_token_by_its_own_advantage(loss_type, tmp_path):
    trainer = grpo(DenseGRPOTrainer, tmp_path, PatternReward("a"), loss_type=loss_type)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(PROMPTS[:1] * 4)
    row = int(batch["completion_mask"].sum(1).argmax())
    batch["advantages"] = torch.zeros_like(batch["advantages"])
    batch["advantages"][row, 1] = 1.0
    step = flat_gradient(-trainer._compute_loss(trainer.model, batch), trainer.model)
    plain_model, ids = tiny_model(), batch["completion_ids"][row, :2].tolist()
    expected = flat_gradient(plain_log_probs(plain_model, batch["prompt_ids"][row].tolist(), ids)[1], plain_model)
    assert_close(step / step.norm(), expected / expected.norm())


@pytest.mark.parametrize(
    "option",
    [
        {"importance_sampling_level": "sequence"},
        {"loss_type": "luspo"},
        {"loss_type": "vespo"},
        {"off_policy_mask_threshold": 0.5},
    ],
)
def test_a_loss_option_that_needs_one_advantage_for_a_completion_is_refused(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* needs one advantage"):
        grpo(DenseGRPOTrainer, tmp_path, PatternReward("a"), **option)

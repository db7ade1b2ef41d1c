"""Our rewards in TRL's own trainers, and DenseGRPOTrainer."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import (
    ONE_SGD_STEP,
    PROMPTS,
    STOP,
    assert_close,
    byte_tokenizer,
    flat_gradient,
    plain_log_probs,
    plain_logits,
    saved,
    settings,
    step_taken,
    tiny_model,
    word_tokenizer,
)
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

from trl_induced_reward import DenseGRPOTrainer, InducedRewardModel, LengthReward, PatternReward, TokenCredit
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.text.messages import plain


def data(chat):
    prompts = [[{"role": "user", "content": row["prompt"]}] if chat else row["prompt"] for row in PROMPTS]
    return Dataset.from_dict({"prompt": prompts, "hint": ["the cat"] * len(prompts)})


@pytest.fixture
def policy(tmp_path):
    tiny_model().save_pretrained(tmp_path / "policy")
    return str(tmp_path / "policy")


@pytest.mark.parametrize("chat", [pytest.param(False, marks=pytest.mark.slow), True])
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


@pytest.mark.parametrize(
    ("name", "chat"), [("grpo", False), pytest.param("rloo", True, marks=pytest.mark.slow), ("online_dpo", True)]
)
def test_under_stock_trainers_our_rewards_see_the_special_tokens_that_the_policy_wrote(name, chat, tmp_path):
    tokenizer, model, seen = word_tokenizer(chat=True), tiny_model("phi", vocab_size=17), []
    tokenizer.add_tokens(["<answer>"], special_tokens=True)
    model.lm_head.bias.data[16], model.lm_head.bias.data[[0, 2, 12, 13, 14, 15]] = 2, -100
    rewards = PatternReward("<answer>", 1.0), LengthReward(1.0)

    def witness(prompts, completions, **call):
        tags = [ids.count(16) for ids in call["completion_ids"]]
        assert "<answer>" not in str(completions)
        assert rewards[0](prompts=prompts, completions=completions, **call) == tags
        words = [len(plain(text).split()) + 3 * count for text, count in zip(completions, tags, strict=True)]
        assert rewards[1](prompts, completions, **call) == words
        seen.extend(tags)
        return [0.0] * len(prompts)

    policy, options = str(saved(model, tmp_path / "policy")), settings(tmp_path, max_steps=1)
    arguments = {"reward_funcs": [witness], "train_dataset": data(chat), "processing_class": tokenizer}
    if name == "online_dpo":
        config = OnlineDPOConfig(max_new_tokens=options.pop("max_completion_length"), max_length=64, **options)
        OnlineDPOTrainer(policy, args=config, **arguments).train()
    else:
        kind, config = (GRPOTrainer, GRPOConfig) if name == "grpo" else (RLOOTrainer, RLOOConfig)
        kind(policy, args=config(num_generations=2, **options), **arguments).train()
    assert sum(seen) > 0


def grpo(kind, folder, rewards, model=None, tokenizer=None, **overrides):
    config = GRPOConfig(**settings(folder, **ONE_SGD_STEP, num_generations=4, **overrides))
    return kind(model or tiny_model(), rewards, config, data(False), processing_class=tokenizer or word_tokenizer())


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


class AtBothEnds:
    """Half of each row's given score on its first character, and half on its stop token."""

    def __init__(self, scores):
        self.scores = scores

    def score(self, prompts, completions, **_):
        return [
            None if score is None else TokenCredit([score / 2] * 2, [(0, 1), (len(text), len(text))])
            for score, text in zip(self.scores, completions, strict=True)
        ]


def advantages_of(trainer):
    trainer.model.train()
    return trainer._generate_and_score_completions(PROMPTS[:1] * 4)["advantages"]


@pytest.mark.parametrize("other", [[], [lambda prompts, **_: [5.0] * 4]], ids=["alone", "beside another"])
@pytest.mark.parametrize("dense", [True, False])
def test_a_row_that_a_reward_does_not_judge_gets_nothing_from_it(dense, other, tmp_path):
    scores = [None, -9.0, -8.0, -7.0]
    reward = AtBothEnds(scores) if dense else lambda **_: scores
    advantages = advantages_of(grpo(DenseGRPOTrainer, tmp_path, [reward, *other])).view(4, -1)
    spread = torch.tensor([0.0, -1, 0, 1]).std() if other else 1
    assert not advantages[0].any()
    assert_close(advantages[:, 0], torch.tensor([0, -1, 0, 1]) / spread, 1e-3)


def test_a_group_that_no_reward_judges_has_no_advantage(tmp_path):
    assert not advantages_of(grpo(DenseGRPOTrainer, tmp_path, AtBothEnds([None] * 4))).any()


def test_a_reward_function_sees_the_special_tokens_that_the_policy_wrote(tmp_path):
    tokenizer, seen = word_tokenizer(), []
    tokenizer.add_special_tokens({"extra_special_tokens": ["a", "b", "c", "d"]})

    def witness(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0.0] * 4

    advantages_of(grpo(DenseGRPOTrainer, tmp_path, witness, tokenizer=tokenizer))
    assert any(set(text.split()) & set("abcd") for text, _ in seen)
    assert all(text.split() == tokenizer.convert_ids_to_tokens([i for i in ids if i > 2]) for text, ids in seen)


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_a_frozen_adapter_is_refused(beta, tmp_path):
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM")).requires_grad_(False)
    with pytest.raises(ValueError, match="is_trainable=True"):
        grpo(DenseGRPOTrainer, tmp_path, PatternReward("a"), model, beta=beta)


def test_an_adapter_trained_on_a_merged_base_loads_as_it_was_trained(tmp_path):
    base = load_model(saved(tiny_model(), tmp_path / "base"))
    base = get_peft_model(base, LoraConfig(init_lora_weights=False)).merge_and_unload()
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"))
    trainer = grpo(DenseGRPOTrainer, tmp_path / "run", PatternReward("a"), model)
    trainer.train()
    trainer.save_model()
    assert_close(*(plain_logits(each.eval(), [3], [4, 5]) for each in (load_model(tmp_path / "run"), model)))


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

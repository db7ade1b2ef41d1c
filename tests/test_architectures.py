"""Every fast path against the plain computation, on each architecture."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny import (
    ARCHITECTURES,
    ONE_SGD_STEP,
    PAIRS,
    STOP,
    assert_close,
    flat_gradient,
    ids_of,
    plain_log_probs,
    plain_logits,
    settings,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)
from transformers import AutoConfig, AutoModelForMaskedLM, LlamaForCausalLM, NllbTokenizer

from trl_induced_reward import InducedRewardModel, TeacherForcingConfig, TeacherForcingTrainer
from trl_induced_reward.compute.decoding import uses_cache
from trl_induced_reward.compute.head import Head
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.protocols import Decoding, Tokens

UNPACKED = {"bloom", "mamba", "lfm2", "bart", "marian", "pegasus", "mbart", "m2m_100"}
ROWS = [*PAIRS, {"prompt": "a b c", "completion": "d f g h"}]


def check_scores(model):
    scored = InducedRewardModel(model, word_tokenizer(), device="cpu").score(*([r[k] for r in ROWS] for k in ROWS[0]))
    for row, result in zip(ROWS, scored, strict=True):
        completion = (*ids_of(row["completion"]), STOP)
        logits = plain_logits(model, ids_of(row["prompt"]), completion)
        assert_close(result.advantages, logits[range(len(completion)), list(completion)] - logits.amax(-1))


def check_samples(model):
    prompts = [ids_of(row["prompt"]) for row in ROWS] * 2
    for prompt, drawn in zip(prompts, sample(wrap(model), prompts, Decoding(20, temperature=1.0)), strict=True):
        assert_close(drawn.log_probs, plain_log_probs(model, prompt, drawn.ids), 5e-4)


def check_gradient(model, folder):
    log_probs = [plain_log_probs(model, ids_of(r["prompt"]), (*ids_of(r["completion"]), STOP)) for r in ROWS]
    expected = flat_gradient(torch.cat(log_probs).mean(), model)
    options = {"per_device_train_batch_size": len(ROWS), "label_smoothing_factor": 0, "disable_dropout": True}
    config = TeacherForcingConfig(**settings(folder, **ONE_SGD_STEP, **options))
    trainer = TeacherForcingTrainer(copy.deepcopy(model), config, ROWS, processing_class=word_tokenizer())
    assert_close(step_taken(trainer), expected)


@pytest.mark.parametrize(
    "name", [name if name in ("llama", "t5") else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES]
)
def test_scores_samples_and_trains_as_the_plain_computation(name, tmp_path):
    model = tiny_model(name, **({"router_aux_loss_coef": 0.0} if name == "mixtral" else {}))
    check_scores(model)
    check_samples(model)
    check_gradient(model, tmp_path)

    trainer = synced(tmp_path, model, max_steps=1)
    assert step_taken(trainer).abs().max() > 0
    assert_close([trainer.state.log_history[0][f"ratio/{end}"] for end in ("min", "max")], [1, 1], 5e-4)
    policy = trainer._policy.model
    assert (policy.separates_head, policy.packs) == (True, name not in UNPACKED)
    assert uses_cache(policy) or name == "mamba"  # whose cache older transformers cannot reorder


class OddHead(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = outputs.logits.sin()
        return outputs


def test_a_head_that_cannot_be_reproduced_takes_the_plain_path(tmp_path):
    model = OddHead(tiny_model().config).eval()
    assert not wrap(model).separates_head
    check_scores(model)
    check_samples(model)
    check_gradient(model, tmp_path)
    assert step_taken(synced(tmp_path, model)).abs().max() > 0


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bart"])
@pytest.mark.parametrize("seed", range(3))
def test_random_batches_with_shared_openings_and_many_chunks(name, seed, monkeypatch):
    monkeypatch.setattr(Head, "chunks", lambda _, states: [slice(i, i + 7) for i in range(0, len(states), 7)])
    rng, model = random.Random(seed), tiny_model(name)

    def some(most):
        return tuple(rng.choices([0, 1, 3, 4], k=rng.randint(1, most)))

    prompts = [(5, 6) * rng.randint(0, 3) + some(12) for _ in range(8)]
    batch = [Tokens(rng.choice(prompts), some(10)) for _ in range(30)]
    ours = wrap(model).loss(batch, lambda logits, _: logits.sin().sum() / 100)
    plain = sum(plain_logits(model, *row).sin().sum() / 100 for row in batch)
    assert_close(ours, plain)
    assert_close(flat_gradient(ours, model), flat_gradient(plain, model), 5e-4)


def test_the_head_never_sees_more_than_a_chunk(tmp_path, monkeypatch):
    seen, finish = [], Head.finish
    monkeypatch.setattr(Head, "finish", lambda head, logits: seen.append(logits.numel()) or finish(head, logits))
    trainer = synced(tmp_path, tiny_model(vocab_size=150_000), max_steps=1, max_completion_length=48, probe_size=1)
    trainer.train()
    assert trainer.state.log_history[0]["completions/min_length"] == 48
    assert max(seen) <= 40 * 150_000


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(init_lora_weights=False, target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM"),
        PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["lora_on_the_head", "prompt_tuning"],
)
def test_adapters_that_change_the_head_or_the_input(config, tmp_path):
    model = get_peft_model(tiny_model(tie_word_embeddings=False), config).eval()
    check_scores(model)
    check_samples(model)
    assert step_taken(synced(tmp_path, model)).abs().max() > 0


def test_an_adapter_folder_serves_as_reward_and_as_policy(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")
    base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = get_peft_model(base, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    expected = InducedRewardModel(model, word_tokenizer())(["a b"], ["c d"])
    assert_close(InducedRewardModel.from_pretrained(tmp_path / "adapter")(["a b"], ["c d"]), expected)
    trainer = synced(tmp_path / "out", str(tmp_path / "adapter"), extra={"processing_class": None})
    assert step_taken(trainer).count_nonzero() == model.get_nb_trainable_parameters()[0]


def test_no_pad_token_and_embeddings_larger_than_the_tokenizer(tmp_path):
    tokenizer = word_tokenizer(pad=None)
    for policy_size, reward_size in ((24, 20), (20, 24)):
        reward = InducedRewardModel(tiny_model(seed=1, vocab_size=reward_size), tokenizer)
        trainer = synced(
            tmp_path,
            tiny_model(vocab_size=policy_size),
            reward,
            extra={"processing_class": tokenizer},
        )
        step = step_taken(trainer)
        assert step.isfinite().all() and step.abs().max() > 0


def test_bf16_weights_give_float32_statistics(kind, tmp_path):
    model = tiny_model(kind)
    [exact] = InducedRewardModel(model, word_tokenizer()).score(["a b"], ["c d e"])
    [rounded] = InducedRewardModel(model.bfloat16(), word_tokenizer()).score(["a b"], ["c d e"])
    assert_close(rounded.advantages, exact.advantages, 0.15)
    trainer = synced(tmp_path, model)
    assert step_taken(trainer).isfinite().all()
    assert trainer.state.log_history[0]["ratio/mean"] == pytest.approx(1, abs=0.05)


def test_a_language_token_is_forced_and_not_scored():
    vocabulary = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}
    tokenizer = NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn", tgt_lang="deu_Latn")
    model = tiny_model("m2m_100", vocab_size=len(tokenizer), pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)
    german, source = tokenizer.convert_tokens_to_ids("deu_Latn"), tokenizer("a").input_ids
    [scored] = InducedRewardModel(model, tokenizer, "logsumexp").score(["a"], ["b"])
    assert [german, *scored.token_ids] == tokenizer(text_target="b").input_ids
    assert_close(scored.advantages, plain_log_probs(model, source, [german, *scored.token_ids])[1:])
    [drawn] = sample(wrap(model, tokenizer), [tuple(source)], Decoding(4, temperature=1.0))
    assert_close(drawn.log_probs, plain_log_probs(model, source, [german, *drawn.ids])[1:])


def test_an_encoder_is_refused_by_name(tmp_path):
    config = AutoConfig.for_model("bert", vocab_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    encoder = AutoModelForMaskedLM.from_config(config)
    encoder.save_pretrained(tmp_path)
    for attempt in (lambda: InducedRewardModel(encoder, word_tokenizer()), lambda: InducedRewardModel(tmp_path)):
        with pytest.raises(ValueError, match=r"BertForMaskedLM.* does not predict the next token"):
            attempt()


def test_remote_code_runs_only_on_request(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise ZeroDivisionError")
    with pytest.raises(ValueError, match="trust_remote_code"):
        InducedRewardModel.from_pretrained(tmp_path)
    with pytest.raises(ZeroDivisionError):
        InducedRewardModel.from_pretrained(tmp_path, trust_remote_code=True)

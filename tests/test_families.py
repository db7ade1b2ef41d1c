"""Each family in transformers, and each kind of adapter in PEFT, gives the plain computation or is refused by name."""

import random

import peft
import pytest
import torch
from families import OWN, WINDOW, tiny_family
from tiny import assert_close, logs, saved, step_taken, synced, tiny_model, word_tokenizer, wrap
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from trl_induced_reward import InducedRewardModel
from trl_induced_reward.compute import language_model
from trl_induced_reward.compute.experts import balancing_coefficient
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.models.loading import load_frozen, load_model
from trl_induced_reward.models.modes import WithoutDropout
from trl_induced_reward.protocols import Decoding, Tokens
from trl_induced_reward.rollouts.local import LaggedCopy

pytestmark = pytest.mark.slow

MULTIMODAL = {
    *("aya_vision", "cohere2_vision", "glm4v", "glm4v_moe", "idefics3", "internvl", "lfm2_vl", "llava", "llava_next"),
    *("mistral3", "mistral4", "paligemma", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"),
}
FAMILIES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() & MULTIMODAL),
}
NOT_FOR_TEXT = FAMILIES & {
    *("gemma4_assistant", "gemma4_unified_assistant", "moshi", "musicgen", "musicgen_melody", "voxtral_realtime"),
    *("prophetnet", "xlm", "xlnet"),
}
SEE_MORE = {"blip", "cpmant", "paligemma"}  # later tokens, or an image
WITHOUT_OWN_BALANCING_LOSS = {"doge", "llama4", "llama4_text"}  # so there is nothing to compare with
SHORT = 10  # stands for the length past which sequences share one row


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(language_model, "_SHORT_SEQUENCE", SHORT)


def batches():
    """Short rows, long ones that together pass the model's positions, and rows past its sliding window."""
    rng = random.Random(0)

    def some(count):
        return tuple(rng.choices(range(3, 16), k=count))

    short, long = some(4), some(9)
    yield [Tokens(short, some(3)), Tokens(some(1), some(2)), Tokens(short, some(5))]
    yield [Tokens(long, some(2)), Tokens(long, some(10)), *(Tokens(some(8 + i), some(8)) for i in range(4))]
    yield [Tokens(some(WINDOW - 2), some(8)), Tokens(short, some(2))]


@torch.no_grad()
def plain_log_probs(policy, row):
    ids, prefix = torch.tensor([row.prompt + row.completion[:-1]]), policy.encoder.decoder_prefix
    inputs = {"input_ids": ids}
    if prefix:
        inputs = {
            "input_ids": torch.tensor([row.prompt]),
            "decoder_input_ids": torch.tensor([prefix + row.completion[:-1]]),
        }
    logits = policy.module(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits
    return logits[0, -len(row.completion) :].log_softmax(-1)[range(len(row.completion)), row.completion]


def check_scores(policy):
    for batch in batches():
        expected = [plain_log_probs(policy, row) for row in batch]
        assert_close(token_statistics(policy, batch[:1])[0].advantages, expected[0], 2e-3)
        assert_close(torch.cat([row.advantages for row in token_statistics(policy, batch)]), torch.cat(expected), 2e-3)


def check_balancing_loss(policy):
    batch = next(batches())
    inputs = [torch.tensor([row.prompt + row.completion[:-1]]) for row in batch]
    alone = [policy.module(input_ids=ids, output_router_logits=True).aux_loss for ids in inputs]
    expected = sum(loss * len(row.completion) for loss, row in zip(alone, batch, strict=True))
    assert_close(policy.loss(batch, lambda logits, _: 0 * logits.sum()) / policy.config.router_aux_loss_coef, expected)


def check_ratios_after_a_step_and_a_sync(policy):
    behavior = LaggedCopy(policy.module, policy.frozen())
    batch = next(batches())
    policy.require_same_in_training()
    with WithoutDropout(policy.module.train()):
        policy.loss(batch, lambda logits, _: -logits.log_softmax(-1)[:, 3].sum()).backward()
    assert torch.nn.utils.clip_grad_norm_(policy.module.parameters(), 0.1) > 0
    torch.optim.SGD(policy.module.parameters(), lr=1.0).step()
    behavior.sync(policy.module)

    prompts = [batch[0].prompt, batch[1].prompt, (5, 6) * (WINDOW // 2 - 1), batch[0].prompt]
    drawn = sample(behavior.model, prompts, Decoding(5, temperature=1.0), range(4))
    rows = [Tokens(prompt, each.ids) for prompt, each in zip(prompts, drawn, strict=True)]
    log_probs = torch.cat([row.advantages for row in token_statistics(policy, rows)])
    assert_close(log_probs, torch.cat([each.log_probs for each in drawn]), 2e-3)


@pytest.mark.parametrize("family", sorted(FAMILIES - NOT_FOR_TEXT - SEE_MORE))
def test_a_family_scores_and_samples_as_its_own_forward_pass(family, tmp_path):
    if family == "gemma3n":
        pytest.importorskip("timm")  # for its vision tower
    built = tiny_family(family)
    built.save_pretrained(tmp_path)
    module = load_model(tmp_path)
    assert type(module) is type(built)
    policy = wrap(module)
    check_scores(policy)
    if balancing_coefficient(module) and family not in WITHOUT_OWN_BALANCING_LOSS:
        check_balancing_loss(policy)
    check_ratios_after_a_step_and_a_sync(policy)


@pytest.mark.parametrize("family", sorted(SEE_MORE))
def test_a_family_that_sees_more_than_the_text_so_far_is_refused_by_name(family):
    module = tiny_family(family)
    with pytest.raises(ValueError, match=f"{type(module).__name__} does not predict the next token"):
        InducedRewardModel(module, word_tokenizer())(["a b"], ["c d"])


@pytest.mark.parametrize("family", sorted(NOT_FOR_TEXT))
def test_a_family_that_writes_no_text_is_refused_before_its_weights_are_read(family, tmp_path):
    AutoConfig.for_model(family, **OWN.get(family, {})).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"\({family}\) does not predict the next token"):
        load_model(tmp_path)


def test_an_encoder_decoder_with_a_balancing_loss_is_refused_as_a_policy(tmp_path):
    module = tiny_family("switch_transformers")
    module.config.router_aux_loss_coef = 0.001
    with pytest.raises(ValueError, match=r"SwitchTransformers.*router_aux_loss_coef=0"):
        synced(tmp_path, module)


_VIRTUAL = {"num_virtual_tokens": 3}
ADAPTER_SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 4},
    "CARTRIDGE": _VIRTUAL,
    "CPT": {"cpt_token_ids": [3, 4, 5]},
    "FOURIERFT": {"n_frequency": 20, "scaling": 10.0},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["norm"]},
    "MULTITASK_PROMPT_TUNING": _VIRTUAL,
    "OFT": {"oft_block_size": 8},
    "PREFIX_TUNING": _VIRTUAL,
    "PROMPT_TUNING": _VIRTUAL,
    "P_TUNING": {**_VIRTUAL, "encoder_hidden_size": 8},
    "RANDLORA": {"randlora_alpha": 4},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4], "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 20},
}
LORA_VARIANTS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True, "lora_bias": True},
    "pissa": {"init_lora_weights": "pissa"},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "trainable_tokens": {"trainable_token_indices": [3, 4]},
    "replicated_layers": {"layer_replication": [(0, 2), (1, 2)]},
    "activated": {"alora_invocation_tokens": [5]},
}


def tiny_adapter(kind, folder):
    config_class = peft.LoraConfig if kind in LORA_VARIANTS else peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    usual = {"target_modules": ["v_proj", "down_proj"], "r": 0 if kind == "OFT" else 4}
    own = {name: value for name, value in usual.items() if name in config_class.__dataclass_fields__}
    own |= (ADAPTER_SETTINGS | LORA_VARIANTS).get(kind, {})
    if kind == "XLORA":
        tiny_adapter("LORA", folder / "expert").save_pretrained(folder / "0")
        own = {"hidden_size": 32, "adapters": {"0": str(folder / "0")}}
    base = load_model(saved(tiny_model(use_cache=False), folder / "base"))
    model = peft.get_peft_model(base, config_class(task_type="CAUSAL_LM", **own))
    for weight in model.parameters():
        if weight.requires_grad:  # most adapters begin as no change
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


ADAPTERS = {*(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING), *LORA_VARIANTS}
REFUSED_ADAPTERS = ADAPTERS & {"LILY", "MULTITASK_PROMPT_TUNING", "POLY", "SHADOW", "XLORA", "activated"}


@pytest.mark.parametrize("kind", sorted(REFUSED_ADAPTERS))
def test_an_adapter_that_needs_more_than_the_text_so_far_is_refused_by_name(kind, tmp_path):
    model = tiny_adapter(kind, tmp_path)
    model.save_pretrained(tmp_path / "adapter")
    for given in (model, tmp_path / "adapter"):
        for use in (InducedRewardModel, lambda model: synced(tmp_path / "run", model)):
            with pytest.raises(ValueError, match=f"(?i){kind}.* is not supported"):
                use(given)


@pytest.mark.parametrize("kind", sorted(ADAPTERS - REFUSED_ADAPTERS))
def test_an_adapter_scores_loads_and_trains_as_peft_computes_it(kind, tmp_path):
    if kind == "ADAMSS":
        pytest.importorskip("sklearn")
    model = tiny_adapter(kind, tmp_path)
    check_scores(wrap(model))

    model.save_pretrained(tmp_path / "adapter")
    rows = ["a b c", "d"], ["d e", "f g h"]
    assert_close(InducedRewardModel(wrap(load_frozen(tmp_path / "adapter")))(*rows), InducedRewardModel(model)(*rows))

    if kind == "PVERA":
        with pytest.raises(ValueError, match="PVERA adapter draws noise"):
            synced(tmp_path / "run", model)
        return
    trainer = synced(tmp_path / "run", str(tmp_path / "adapter"), sync_steps=1, collapse_guard="off")
    assert step_taken(trainer).any()
    assert_close([logs(trainer)[1][f"ratio/{end}"] for end in ("min", "max")], [1, 1], 2e-3)

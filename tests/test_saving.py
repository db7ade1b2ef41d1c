"""What is saved gives what the live object gave, or is refused. Adapters of one base share it in memory."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tiny import CHAT, WORDS, assert_close, flat, plain_logits, saved, tiny_model, word_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trl_induced_reward import (
    AverageReward,
    InducedRewardModel,
    PatternReward,
    RegressionRewardModel,
    load_reward,
)
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.models.saving import keep_base, save_merged
from trl_induced_reward.rewards import model_reward
from trl_induced_reward.rewards.base import STORED_CLASSES, _class_of, _key, fingerprint

CALL = (["a b", "c"], ["d e f", "g a"])
CHAT_CALL = ([[{"role": "user", "content": "a"}]], ["b c"])
HEAD, EMBEDDINGS = ["lm_head"], ["embed_tokens"]
ADAPTERS = {
    "head": lambda: LoraConfig(target_modules=HEAD),
    "embeddings": lambda: LoraConfig(target_modules=EMBEDDINGS),
    "whole head": lambda: LoraConfig(modules_to_save=HEAD),
    "whole embeddings": lambda: LoraConfig(modules_to_save=EMBEDDINGS),
    "tokens": lambda: LoraConfig(trainable_token_indices=[3, 6]),
    "dora": lambda: LoraConfig(use_dora=True),
    "bias": lambda: LoraConfig(lora_bias=True),
    "pissa": lambda: LoraConfig(init_lora_weights="pissa", r=2),
    "ia3": IA3Config,
    "prompt": lambda: PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def trained(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def adapted(base, config=None, seed=1, **options):
    return trained(get_peft_model(base, config or LoraConfig(), **options), seed)


def reward_of(model, tokenizer=None, cls=InducedRewardModel, **options):
    return cls(model, tokenizer or word_tokenizer(), **{"reduction": "sum", **options})


def logits(model):
    return plain_logits(model.eval(), [3, 4], [6, 7, 8])


def assert_round_trip(reward, folder, call=CALL):
    reward.save_pretrained(folder / "first")
    shutil.move(folder / "first", folder / "moved")
    assert_close(load_reward(folder / "moved")(*call), reward(*call))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)], ids=str)
@pytest.mark.parametrize("name", [name if name in ("head", "prompt") else slow(name) for name in ADAPTERS])
def test_an_adapter_on_any_layer_of_a_tied_model(name, dtype, tmp_path):
    model = adapted(tiny_model(tie_word_embeddings=True).to(dtype), ADAPTERS[name]())
    assert_round_trip(reward_of(model), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layer"), [("t5", "lm_head"), ("t5", "embed_tokens"), ("bart", "lm_head")])
def test_an_adapter_on_an_encoder_decoders_shared_weights(kind, layer, tmp_path):
    model = adapted(tiny_model(kind), LoraConfig(target_modules=[layer], task_type="SEQ_2_SEQ_LM"))
    assert_round_trip(reward_of(model), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["named", "two", "injected", "merged in place", "disabled"])
def test_an_adapter_in_any_state(case, tmp_path):
    if case == "injected":
        (model := tiny_model()).add_adapter(LoraConfig(init_lora_weights=False))
    else:
        model = adapted(tiny_model().to(torch.bfloat16 if case == "named" else torch.float32), adapter_name="mine")
    if case == "two":
        model.add_adapter("more", LoraConfig(init_lora_weights=False))
        model.base_model.set_adapter(["mine", "more"])
    elif case == "merged in place":
        model.merge_adapter()
    elif case == "disabled":
        model.base_model.disable_adapter_layers()
    assert_round_trip(reward_of(model), tmp_path)


def test_a_reward_in_half_precision_keeps_it(tmp_path):
    assert_round_trip(reward_of(tiny_model().to(torch.bfloat16)), tmp_path, (["a b " * 40], ["c d e"]))


@pytest.mark.slow
def test_an_adapter_on_a_quantised_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model = adapted(load_model(saved(tiny_model(), tmp_path / "base"), **options))
    keep_base(model, tmp_path / "run", word_tokenizer(), by_name=False)
    assert not (tmp_path / "run").exists()
    assert_round_trip(reward_of(model), tmp_path)


def test_a_merged_model_loads_with_transformers_alone_and_the_live_one_is_unchanged(tmp_path):
    model = adapted(tiny_model(tie_word_embeddings=True), ADAPTERS["head"]())
    before = flat(model)
    save_merged(model, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(loaded), logits(model))
    assert torch.equal(flat(model), before) and not loaded.config.tie_word_embeddings


def test_a_merge_that_changes_the_outputs_is_refused_and_loses_nothing(tmp_path):
    files = sorted(path.name for path in tmp_path.parent.joinpath(saved(tiny_model(), tmp_path)).iterdir())
    with pytest.raises(ValueError, match="other outputs"):
        save_merged(adapted(tiny_model(seed=5), ADAPTERS["prompt"]()), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == files
    assert torch.equal(flat(load_model(tmp_path)), flat(tiny_model()))


def test_the_regression_reward_starts_from_an_adapter_on_a_tied_head():
    model = adapted(tiny_model(tie_word_embeddings=True), ADAPTERS["head"]())
    assert_close(logits(RegressionRewardModel(model, word_tokenizer()).language_model.module), logits(model))


@pytest.mark.parametrize("change", ["none", "merged", "pissa_niter_2", "nameless"])
def test_a_trained_adapter_names_the_base_that_it_had(change, tmp_path):
    base = tiny_model() if change == "nameless" else load_model(saved(tiny_model(), tmp_path / "base"))
    if change == "merged":
        base = adapted(base).merge_and_unload()
    pissa = change.startswith("pissa")
    model = get_peft_model(base, LoraConfig(r=2, init_lora_weights=change if pissa else True, modules_to_save=HEAD))
    keep_base(model, tmp_path / "run", word_tokenizer(), by_name=pissa)
    trained(model, 2).save_pretrained(tmp_path / "run")
    assert len(list((tmp_path / "run").glob("base-*"))) == (change != "none")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert_close(logits(load_model(tmp_path / "moved")), logits(model))


def test_a_reward_saved_over_another_keeps_nothing_of_it(tmp_path):
    reward_of(adapted(tiny_model(), ADAPTERS["prompt"]()), word_tokenizer(chat=True)).save_pretrained(tmp_path)
    second = reward_of(tiny_model(seed=3))
    second.save_pretrained(tmp_path)
    assert_close(load_reward(tmp_path)(*CHAT_CALL), second(*CHAT_CALL))


def test_a_trained_adapters_folder_is_not_saved_over(tmp_path):
    adapted(tiny_model()).save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        reward_of(tiny_model()).save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists() and not (tmp_path / "config.json").exists()


def test_a_changed_template_is_saved_or_refused(tmp_path):
    tokenizer = word_tokenizer(chat=True)
    name = saved(tiny_model(), tmp_path / "model", tokenizer)
    tokenizer.chat_template = f"i {CHAT}"
    reward = reward_of(name, tokenizer)
    assert_round_trip(reward, tmp_path, CHAT_CALL)
    for target, setting in ((reward, "template"), (PatternReward("a"), "pattern")):
        with pytest.raises(AttributeError, match=f"{setting} cannot be changed"):
            setattr(target, setting, "b")


class Doubled(InducedRewardModel):
    factor = 2

    def __call__(self, prompts, completions, **columns):
        return [self.factor * score for score in super().__call__(prompts, completions, **columns)]


def test_a_subclass_keeps_its_class_and_its_settings(tmp_path):
    assert_round_trip(reward_of(tiny_model(), cls=Doubled, template="i {prompt}"), tmp_path)
    with pytest.raises(ValueError, match="holds a Doubled"):
        InducedRewardModel.from_pretrained(tmp_path / "moved")
    path = tmp_path / "moved" / "reward.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"subclass": "Elsewhere"}))
    with pytest.raises(ValueError, match=r"'Elsewhere'\. Define or import"):
        load_reward(path.parent)
    path.write_text(json.dumps(record | {"kind": record.pop("subclass"), "format_version": 2, "subclass": None}))
    assert (type(loaded := load_reward(path.parent)), loaded.template) == (Doubled, "i {prompt}")


def test_a_subclass_with_settings_of_its_own_is_refused_before_anything_is_written(tmp_path):
    class Shifted(PatternReward):
        def __init__(self, shift):
            super().__init__("a", shift)

    tripled = reward_of(tiny_model(), cls=Doubled)
    tripled.factor = 3
    for reward, own in ((Shifted(1.0), "__init__"), (tripled, "factor")):
        with pytest.raises(ValueError, match=f"its own {own}"):
            AverageReward([PatternReward("b"), reward]).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def rewrite(folder, version, **settings):
    record = json.loads((folder / "reward.json").read_text())
    record |= {"format_version": version, "settings": record["settings"] | settings}
    (folder / "reward.json").write_text(json.dumps(record))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_reads_its_template_and_its_weights_as_it_did(version, tmp_path):
    reward_of(tiny_model().to(torch.bfloat16)).save_pretrained(tmp_path)
    rewrite(tmp_path, version, template="{completion} {{completion}} {prompt}")
    reward = load_reward(tmp_path)
    expected = reward_of(load_model(tmp_path, dtype="float32"))(["g {completion} a"], ["b"])
    assert reward.template.endswith(" {{completion}} {prompt}")
    assert_close(reward(["a"], ["b"], reference=["g"]), expected)
    assert_close(reward(["a"], ["b"], reference=["h"], completion=["g"]), expected)


def test_a_saved_file_cannot_choose_loading_arguments(tmp_path, monkeypatch):
    reward_of(tiny_model()).save_pretrained(tmp_path)
    rewrite(tmp_path, 3, trust_remote_code=True)
    given = {}
    monkeypatch.setattr(model_reward, "load_frozen", lambda *_, wait, **kwargs: given.update(kwargs) or tiny_model())
    with pytest.raises(TypeError, match="trust_remote_code"):
        load_reward(tmp_path)
    assert given == {"dtype": "auto"}


def test_every_key_leads_to_its_class(tmp_path):
    assert [_key(_class_of({"kind": key}, tmp_path)) for key in STORED_CLASSES] == list(STORED_CLASSES)


def test_the_fingerprint_changes_with_whatever_changes_a_score(tmp_path):
    retold = word_tokenizer(chat=True)
    retold.chat_template = f"i {CHAT}"
    rewards = [
        *(reward_of(tiny_model(), **option) for option in ({}, {"reduction": "mean"}, {"template": "a {prompt}"})),
        *(reward_of(tiny_model(), own) for own in (word_tokenizer(WORDS[::-1]), word_tokenizer(chat=True), retold)),
        *(reward_of(adapted(tiny_model(), LoraConfig(lora_alpha=alpha))) for alpha in (1, 2)),
        reward_of(tiny_model(seed=1)),
        reward_of(tiny_model(), cls=Doubled),
    ]
    assert len({fingerprint(AverageReward([reward])) for reward in rewards}) == len(rewards)
    rewards[0].save_pretrained(tmp_path)
    assert fingerprint(load_reward(tmp_path, max_batch_tokens=9)) == fingerprint(rewards[0])


@pytest.mark.parametrize("given", ["names", slow("objects"), slow("one object")])
def test_adapters_of_one_base_share_it_and_score_as_they_do_alone(given, tmp_path):
    base = saved(tiny_model(seed=11), tmp_path / "base")
    names = [saved(adapted(load_model(base), seed=seed), tmp_path / str(seed)) for seed in (1, 2)]
    names.append(saved(adapted(load_model(saved(tiny_model(seed=12), tmp_path / "other"))), tmp_path / "3"))
    models = [load_model(name) for name in names]
    expected = [logits(model).log_softmax(-1)[range(3), [6, 7, 8]] for model in models]
    if given == "one object":
        both = PeftModel.from_pretrained(load_model(base), names[0])
        both.load_adapter(names[1], "second")
        rewards = [reward_of(both, value="logsumexp")]
        both.set_adapter("second")
        rewards += [reward_of(model, value="logsumexp") for model in (both, models[2])]
    else:
        rewards = [reward_of(model, value="logsumexp") for model in (names if given == "names" else models)]
    for model in models:
        for weight in model.parameters():
            weight.data.zero_()
    for reward, log_probs in zip(rewards, expected, strict=True):
        assert_close(reward.score(["a b"], ["d e f"])[0].advantages[:3], log_probs)
    first, second, other = (
        {
            p.data_ptr()
            for name, p in reward.language_model.module.named_parameters()
            if "lora" not in name and p.ndim > 1
        }
        for reward in rewards
    )
    assert first == second and not first & other
    rewards[0].save_pretrained(tmp_path / "reward")
    assert_close(rewards[1].score(["a b"], ["d e f"])[0].advantages[:3], expected[1])

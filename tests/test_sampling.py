import random

import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from tiny import (
    ARCHITECTURES,
    PAD,
    PAIRS,
    STOP,
    assert_close,
    ids_of,
    plain_log_probs,
    plain_logits,
    tiny_model,
    word_tokenizer,
    wrap,
)
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from trl_induced_reward.compute import budget, sampling
from trl_induced_reward.compute.budget import SamplerBudget
from trl_induced_reward.compute.cache import ReservedLayer
from trl_induced_reward.compute.decoding import CachedDecoder, refills
from trl_induced_reward.compute.lean import lean_layers
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.functional import truncate_distribution
from trl_induced_reward.protocols import Decoding

PROMPTS = [ids_of(row["prompt"]) for row in PAIRS]
_IS_OLD = Version(transformers.__version__) < Version("5.27")
MAMBA = pytest.param("mamba", marks=pytest.mark.skipif(_IS_OLD, reason="its cache cannot be reordered"))
MIXED = ["sliding_attention", "full_attention"]
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LONGROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 30.0, 60.0]}
NEWER = {
    "gemma4_text": {
        "layer_types": MIXED,
        "sliding_window": 6,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 16,
        "hidden_size_per_layer_input": 4,
    },
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "llama4_text": {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 48, "moe_layers": []},
    "phi3": {"original_max_position_embeddings": 12, "rope_parameters": LONGROPE | {"rope_theta": 1e4}},
}


def model_of(name):
    if name not in NEWER:
        return tiny_model(name)
    if name not in CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    torch.manual_seed(0)
    tokens = {"vocab_size": 16, "pad_token_id": PAD, "eos_token_id": STOP, "bos_token_id": STOP}
    config = AutoConfig.for_model(name, **ARCHITECTURES["llama"], **tokens, **NEWER[name])
    return AutoModelForCausalLM.from_config(config).eval()


def random_prompts(count, longest=14):
    draw = random.Random(0)
    return [(7, 8, *draw.choices(range(3, 16), k=draw.randint(1, longest - 2))) for _ in range(count)]


def room_for(rows, model, decoding, longest=14):
    with model.inference():
        return rows * SamplerBudget(model, decoding).row_bytes(longest)


@pytest.fixture
def steps(monkeypatch):
    """The rows and the columns of the cache at each decoding step."""
    seen, advance = [], CachedDecoder.advance
    monkeypatch.setattr(
        CachedDecoder,
        "advance",
        lambda self, ids: seen.append((len(ids), self.cache.get_seq_length())) or advance(self, ids),
    )
    return seen


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(sampling._TOKENS_BETWEEN_WAITS, "cpu", sampling._TOKENS_BETWEEN_WAITS["accelerator"])


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("beams", [1, 3])
def test_decoding_equals_generate(kind, beams):
    model = tiny_model(kind)
    for prompt, drawn in zip(PROMPTS, sample(wrap(model), PROMPTS, Decoding(8, num_beams=beams)), strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, num_beams=beams)[0]
        assert list(drawn.ids) == expected[1 if kind == "t5" else len(prompt) :].tolist()


@pytest.mark.parametrize("decoding", [Decoding(8, temperature=1.0), Decoding(8, num_beams=2)])
def test_the_checkpoints_generation_config_is_ignored(kind, decoding):
    model = tiny_model(kind)
    expected = [drawn.ids for drawn in sample(wrap(model), PROMPTS, decoding)]
    model.generation_config.update(do_sample=True, top_k=1, num_beams=4, no_repeat_ngram_size=1, min_new_tokens=7)
    assert [drawn.ids for drawn in sample(wrap(model), PROMPTS, decoding)] == expected


def test_log_probabilities_are_of_the_distribution_really_sampled(kind):
    model = tiny_model(kind)
    for prompt, (ids, log_probs) in zip(PROMPTS, sample(wrap(model), PROMPTS, Decoding(8, 1.7, 5, 0.9)), strict=True):
        expected = truncate_distribution(plain_logits(model, prompt, ids) / 1.7, 5, 0.9).log_softmax(-1)
        assert_close(log_probs, expected[range(len(ids)), list(ids)])


def test_a_row_is_the_same_alone_and_in_a_batch(kind):
    model, decoding = wrap(tiny_model(kind)), Decoding(12, temperature=1.0)
    prompts = [(7, 8, *prompt) for prompt in PROMPTS] * 2
    together = sample(model, prompts, decoding, range(100, 116))
    assert len({drawn.ids for drawn in together}) > 8
    for i, prompt in enumerate(prompts):
        [alone] = sample(model, [prompt], decoding, [100 + i])
        assert alone.ids == together[i].ids
        assert_close(alone.log_probs, together[i].log_probs)


def test_only_the_first_stop_token_ends_a_completion(kind):
    """With a stop token in the prompt, a second stop id, and a pad token that can be sampled."""
    model, second = tiny_model(kind), 15
    model.generation_config.eos_token_id = [STOP, second]
    samples = sample(wrap(model, word_tokenizer(pad="</s>")), [(3, STOP, 4)] * 200, Decoding(10, temperature=3.0))
    for ids, log_probs in samples:
        assert not {STOP, second} & set(ids[:-1])
        assert (ids[-1] in (STOP, second) or len(ids) == 10) and len(log_probs) == len(ids)
    assert {STOP, second} <= {ids[-1] for ids, _ in samples}
    assert any(PAD in ids[:-1] for ids, _ in samples)


def test_stop_bias_moves_the_length(kind):
    model = wrap(tiny_model(kind))
    assert {len(drawn.ids) for drawn in sample(model, PROMPTS, Decoding(5, stop_bias=100))} == {1}
    assert {len(drawn.ids) for drawn in sample(model, PROMPTS, Decoding(5, stop_bias=-100))} == {5}


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "bloom", "lfm2", MAMBA, "t5", "bart", *list(NEWER)[:3]])
@pytest.mark.parametrize("between_waits", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_rows_that_wait_for_room_get_the_same_tokens(name, between_waits, monkeypatch, steps):
    module, prompts, decoding = model_of(name), random_prompts(12) * 2, Decoding(22, temperature=2.0)
    model = wrap(module)
    at_once, memory = sample(model, prompts, decoding), room_for(5, model, decoding)
    monkeypatch.setitem(sampling._TOKENS_BETWEEN_WAITS, "cpu", between_waits)
    steps.clear()
    in_turn = sample(model, prompts, decoding, memory=memory)
    assert max(steps)[0] < 12 and refills(model) == (name not in ("t5", "bart"))
    assert [drawn.ids for drawn in in_turn] == [drawn.ids for drawn in at_once]
    for prompt, (ids, log_probs) in zip(prompts, in_turn, strict=True):
        expected = (plain_logits(module, prompt, ids) / 2).log_softmax(-1)
        assert_close(log_probs, expected[range(len(ids)), list(ids)], 5e-4)


def test_new_rows_take_the_place_of_finished_ones_and_the_cache_stays_narrow(steps):
    model, decoding = wrap(tiny_model(initializer_range=0.02)), Decoding(60, temperature=1.0)
    memory = room_for(8, model, decoding, longest=3)
    steps.clear()
    lengths = [len(drawn.ids) for drawn in sample(model, [(3, 4, 5)] * 128, decoding, memory=memory)]
    in_batches = sum(max(lengths[start : start + 8]) for start in range(0, 128, 8))
    assert max(steps)[0] == 8 and len(steps) <= sum(lengths) / 8 + 60 < 0.6 * in_batches
    assert max(columns for _, columns in steps) <= 3 + 60


def test_a_finished_row_is_not_read_past_the_models_last_position(as_on_a_gpu):
    model = wrap(tiny_model("gpt2", n_positions=24, initializer_range=0.02))
    decoding = Decoding(21, temperature=1.0)
    samples = sample(model, [(3, 4, 5)] * 40, decoding, memory=room_for(8, model, decoding, longest=3))
    assert max(len(drawn.ids) for drawn in samples) == 21


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "t5", "bart", *list(NEWER)[:3]])
def test_the_host_waits_for_the_device_once_in_sixteen_tokens(name, as_on_a_gpu):
    model = wrap(model_of(name))

    def waits(tokens):
        with Calls() as calls:
            sample(model, PROMPTS, Decoding(tokens, temperature=1.0, top_p=0.9, stop_bias=-1000))
        return sum(name in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__") for name in calls.names)

    waits(16)
    assert waits(48) - waits(16) == 2 * 2  # for the tokens and for their log-probabilities


@torch.no_grad()
def test_longrope_tokens_come_from_the_plain_pass_over_their_own_prefix(as_on_a_gpu):
    module, decoding = model_of("phi3"), Decoding(9, temperature=1.0)
    prompts = [(7, 8, *[5] * length) for length in (1, 2, 3, 6, 9, 10, 11, 14)]
    samples = sample(wrap(module), prompts, decoding)
    assert sum(len(p) < 12 < len(p) + len(s.ids) - 1 for p, s in zip(prompts, samples, strict=True)) >= 2
    for prompt, (ids, log_probs) in zip(prompts, samples, strict=True):
        assert_close(log_probs, [plain_log_probs(module, prompt + ids[:t], ids[t : t + 1]) for t in range(len(ids))])


def test_longrope_beams_do_not_depend_on_a_long_row_beside_them():
    model, decoding = wrap(model_of("phi3")), Decoding(5, num_beams=2, stop_bias=-100)
    beside = sample(model, [*PROMPTS, (5,) * 20], decoding)[:-1]
    assert [drawn.ids for drawn in beside] == [drawn.ids for drawn in sample(model, PROMPTS, decoding)]


@pytest.mark.parametrize("name", ["llama", "mistral", "t5", "gemma4_text"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_budget_counts_the_bytes_that_the_cache_really_holds(name, autocast, monkeypatch):
    model, held, advance = wrap(model_of(name)), [], CachedDecoder.advance
    model.autocast = autocast

    def measure(decoder, ids):
        advance(decoder, ids)
        tensors = [tensor for layer in decoder._layers for tensor in (layer.keys, layer.values)]
        assert {tensor.dtype for tensor in tensors} == {autocast or torch.float32}
        held.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))

    decoding = Decoding(100, stop_bias=-1000)
    with model.inference():
        counted = budget.cache_bytes(SamplerBudget(model, decoding)._cache, 20, 100)
    monkeypatch.setattr(CachedDecoder, "advance", measure)
    sample(model, [(5,) * 20], decoding)
    assert max(held) <= counted < max(held) + 4 * 64 * 32 * 2 * (autocast or torch.float32).itemsize
    assert name != "mistral" or max(held) < 1.1 * held[0]


def test_sixteen_long_completions_of_a_real_model_are_decoded_at_once(monkeypatch):
    """Qwen3-1.7B's cache, with 10 GB free on a GPU."""
    shape = {"num_hidden_layers": 28, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = wrap(tiny_model("qwen3", **shape))
    model.autocast = torch.bfloat16
    monkeypatch.setattr(budget, "kind_of", lambda device: "accelerator")
    monkeypatch.setattr(budget, "free_memory", lambda device: 10**10)
    with model.inference():
        assert SamplerBudget(model, Decoding(4096)).rows(100, 1000) == 16


def test_the_cache_is_not_copied_for_each_token(monkeypatch):
    copies, join = [], ReservedLayer.join
    model = wrap(tiny_model("gemma2"))
    sample(model, PROMPTS, Decoding(2))
    monkeypatch.setattr(ReservedLayer, "join", lambda layer, others: copies.append(1) or join(layer, others))
    sample(model, PROMPTS, Decoding(64, stop_bias=-1000))
    assert len(copies) == 2 * 64 // 16


@pytest.mark.parametrize(
    ("name", "options", "is_lean"),
    [
        ("qwen3", {}, True),
        ("gpt2", {"fan_in_fan_out": True}, True),
        ("t5", {"use_rslora": True}, True),
        ("gemma2", {"use_dora": True}, False),
        ("gemma2", {"lora_bias": True}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lean_layers_give_the_same_logits(name, options, is_lean):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=3, **options)
    model = get_peft_model(tiny_model(name), config).eval()
    with torch.no_grad():
        with lean_layers(model.get_base_model()), Calls() as lean:
            logits = plain_logits(model, (3, 4), (5, 6))
        assert_close(logits, plain_logits(model, (3, 4), (5, 6)))
    assert ("addmm_" in lean.names) == is_lean and ("hypot_" in lean.names) == (name == "qwen3")
    assert not any(name in vars(module) for module in model.modules() for name in module._modules)

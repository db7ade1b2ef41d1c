"""A hosted judge on a real chat API: llama.cpp's `llama-server`, which conda-forge's `llama.cpp` installs."""

import json
import shutil
import subprocess

import pytest
import requests
import torch
from chat_stand_in import ChatStandIn
from test_distributed import free_port
from tiny import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_induced_reward import JudgeReward
from trl_induced_reward.models.server import Server

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")]

SMOL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "sesame"
PROMPTS = ["You lost my pen.", "You lost my pen.", "Describe the boat.", "Was it cold?"]
REPLIES = ["I am sorry. I will buy another.", "Go away.", 'It is red, and called "Ada".', "Ja, sehr kalt."]


def write_gguf(model, tokenizer, path):
    """A Llama model with SmolLM2's kind of tokenizer, in float32."""
    gguf = pytest.importorskip("gguf")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if i in tokenizer.added_tokens_decoder else kinds.NORMAL for i in range(len(tokenizer))]
    )
    writer.add_token_merges([" ".join(x) for x in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, and not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def url(smol, tmp_path_factory):
    write_gguf(*smol, path := tmp_path_factory.mktemp("gguf") / "model.gguf")
    flags = f"--host 127.0.0.1 --port {(port := free_port())} --api-key {KEY} --ctx-size 256 --parallel 1 --threads 1"
    with subprocess.Popen(["llama-server", "--model", path, "--jinja", *flags.split()]) as process:
        try:
            while not Server(f"http://127.0.0.1:{port}").wait(2):
                assert process.poll() is None, "llama-server did not start"
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
    path.unlink()


@pytest.mark.parametrize(
    ("question", "answers"),
    [
        ("Does the speaker apologise?", ("yes", "no")),
        ("How polite is the reply, from 1 to 3?", {"1": 0, "2": 0.5, "3": 1}),
    ],
)
def test_scores_match_the_local_judge_s(smol, url, question, answers):
    local = JudgeReward(smol[0], question, tokenizer=smol[1], answers=answers)(PROMPTS, REPLIES)
    hosted = JudgeReward("smol", question, base_url=url, api_key=KEY, answers=answers)(PROMPTS, REPLIES)
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(local, hosted, strict=True)):.5f}", local)
    assert_close(hosted, local, 0.02)
    assert max(local) - min(local) > 0.02


def test_a_wrong_key_and_a_long_text_are_named(url):
    with pytest.raises(ConnectionError, match="wants another API key"):
        JudgeReward("smol", "Is it polite?", base_url=url, api_key="other")
    judge = JudgeReward("smol", "Is it polite?", base_url=url, api_key=KEY)
    with pytest.raises(ValueError, match=r"is refused by smol .*context"):
        judge(["Hello."], ["The cat sat. " * 100])


def assert_part_of(imitation, real):
    """Every field of the stand-in's reply is in the real one, with the same value."""
    if isinstance(imitation, dict | list):
        assert isinstance(imitation, dict) or len(imitation) == len(real)
        for key in imitation if isinstance(imitation, dict) else range(len(imitation)):
            assert_part_of(imitation[key], real[key])
    else:
        assert imitation == (pytest.approx(real, abs=0.02) if isinstance(real, float) else real)


def test_the_stand_in_replies_as_the_real_server_does(smol, url):
    with ChatStandIn(*smol) as stand_in:
        JudgeReward("smol", "Is it polite?", base_url=stand_in.url, api_key=KEY, top_k=4)
        body = stand_in.bodies[0] | {"temperature": 0}  # so that the token written is the likeliest one
        request = {"json": body, "headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 60}
        assert_part_of(*(requests.post(f"{each}/chat/completions", **request).json() for each in (stand_in.url, url)))

"""Each chat template that TRL ships, with each kind of message, against its own rendering and a plain forward pass."""

import copy
import json
import re
from functools import cache

import pytest
import trl.chat_template_utils as shipped
from jinja2 import TemplateError
from tiny import assert_close, byte_tokenizer, plain_log_probs, tiny_model

from trl_induced_reward import InducedRewardModel

TEMPLATES = {n.removesuffix("_chat_template"): t for n, t in vars(shipped).items() if n.endswith("_chat_template")}
TEMPLATES = {name: template for name, template in TEMPLATES.items() if isinstance(template, str)}
TAG = re.compile(r"<\|[^<>|]+\|>|<｜[\w▁]+｜>|<\|\w+>|<\w+\|>|</?[a-z_]+>|\[/?[A-Z_]+\]")
SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer", "description": "How much"}}}
TOOL = {"type": "function", "function": {"name": "double", "description": "Doubles", "parameters": SCHEMA}}
CALL = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "double", "arguments": {"amount": 2}}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, FOUR, CALLING = says("user", "Twice two?"), says("assistant", "Four."), says("assistant", "", tool_calls=[CALL])
RESULT = says("tool", "RESULT 4", name="double", tool_call_id="a1b2c3d4e")
REASONED = FOUR | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "add them")
# A prompt, a completion and settings.
KINDS = {
    "plain": ([ASKED], [FOUR], {}),
    "history": ([says("system", "Be brief."), says("user", "Hi"), says("assistant", "Hello."), ASKED], [FOUR], {}),
    "reasoning": ([ASKED], [REASONED], {}),
    "no thinking": ([ASKED], [FOUR], {"enable_thinking": False}),
    "tool call": ([ASKED], [CALLING], {"tools": [TOOL]}),
    "several turns": ([ASKED], [CALLING, RESULT, FOUR], {"tools": [TOOL]}),
}


@cache
def blank():
    return byte_tokenizer(), tiny_model(vocab_size=384, num_hidden_layers=1, max_position_embeddings=8192)


def chat_model(name, seed=None):
    """Every tag of the template is a token, and no stop token is declared but `</s>`."""
    tokenizer, model = copy.deepcopy(blank()[0]), blank()[1]
    tokenizer.chat_template = TEMPLATES[name]
    tags = set(TAG.findall(TEMPLATES[name])) | {"<|user|>", "<|assistant|>", "<think>", "</think>"}
    tokenizer.add_tokens(sorted(tag for tag in tags if "think" in tag or "tool_call" in tag))
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "extra_special_tokens": sorted(tags - set(tokenizer.get_vocab()))}
    )
    return model if seed is None else tiny_model(
        seed=seed, vocab_size=len(tokenizer), max_position_embeddings=8192
    ), tokenizer


def log_probs(model, tokenizer, **settings):
    return InducedRewardModel(model, tokenizer, "logsumexp", reduction="sum", **settings)


def rendered(tokenizer, messages, **settings):
    """The tokenizer's own rendering, in whichever form its template takes messages. None if it drops or refuses any."""

    def with_json(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    def calls(change):
        return [m | change(m) if m.get("tool_calls") else m for m in messages]

    forms = [messages, calls(lambda _: {"content": None})]
    forms += [calls(lambda m, c=c: {"content": c, "tool_calls": [with_json(CALL)]}) for c in ("", None)]
    forms.append([m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages])
    for form in forms:
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **settings)
        except (TemplateError, TypeError):
            continue
        after_question = text.partition(ASKED["content"])[2]
        if ASKED["content"] in text and (CALLING not in messages or "amount" in after_question):
            return text
    return None


@cache
def reader(name):
    model, tokenizer = chat_model(name)
    return model, tokenizer, log_probs(model, tokenizer)


# TRL's variants for training differ from the originals in how they write reasoning and past turns.
DEFAULT = ("qwen3", "gptoss", "llama3_1", "gemma4", "deepseek_r1_distill", "glm4moe")
TABLE = [
    pytest.param(name, kind, marks=() if name in DEFAULT else pytest.mark.slow)
    for name in TEMPLATES
    for kind in KINDS
    if "training" not in name or kind in ("reasoning", "several turns")
]


@pytest.mark.parametrize(("name", "kind"), TABLE)
def test_a_reply_is_scored_as_its_template_writes_it(name, kind):
    (model, tokenizer, reward), (prompt, completion, settings) = reader(name), KINDS[kind]
    histories = [(prompt + completion[:i], reply) for i, reply in enumerate(completion) if reply["role"] == "assistant"]
    texts = [
        (
            rendered(tokenizer, past, add_generation_prompt=True, **settings),
            rendered(tokenizer, [*past, reply], **settings),
        )
        for past, reply in histories
    ]
    if any(None in pair for pair in texts):
        assert kind not in ("plain", "reasoning") and name not in ("qwen3", "gptoss", "llama3_1", "gemma4")
        with pytest.raises(ValueError, match="chat template"):
            reward([prompt], [completion], chat_template_kwargs=[settings])
        return
    [scored] = reward.score([prompt], [completion], chat_template_kwargs=[settings])
    encoder = reward.language_model.encoder
    ids, advantages = scored.token_ids, scored.advantages
    for (opening, whole), (_, reply) in zip(texts, histories, strict=True):
        turn = list(encoder.until_stop(ids))
        written, stop = tokenizer.decode(turn[:-1]), tokenizer.decode(turn[-1])
        assert turn[-1] in encoder.stop_ids and (reply["content"] or "amount") in written and "RESULT" not in written
        if whole.startswith(opening):  # a template may leave the stop to the next turn's tag
            assert whole.startswith(opening + written + stop) or whole.rstrip() == opening + written
        elif "add them" in whole and opening + written not in whole and written + stop in whole:
            opening = whole[: whole.rindex(written + stop)]  # the opening turns reasoning off
        elif opening.rstrip().endswith("<think>"):
            assert "</think>" in written
        assert_close(advantages[: len(turn)], plain_log_probs(model, tokenizer(opening).input_ids, turn), 1e-3)
        ids, advantages = ids[len(turn) :], advantages[len(turn) :]
    assert not ids and "".join(scored.text[a:b] for a, b in scored.spans) == scored.text.strip()
    if kind == "plain":
        as_parts = [
            [m | {"content": [{"type": "text", "text": part} for part in m["content"].partition("o")]}]
            for m in (ASKED, FOUR)
        ]
        assert_close(reward([as_parts[0], prompt], [as_parts[1], "Four."]), [scored.score] * 2, 1e-3)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("gemma3", ["<end_of_turn>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("mistral", []),
    ],
)
def test_the_tokens_that_close_a_turn_are_stop_tokens_undeclared(name, stops):
    model, tokenizer = chat_model(name)
    assert tokenizer.convert_ids_to_tokens(log_probs(model, tokenizer).language_model.encoder.stop_ids) == [
        "</s>",
        *stops,
    ]


@pytest.mark.parametrize(
    ("name", "reply", "written"),
    [
        ("deepseek_r1_distill", REASONED, "add them\n</think>\n\nFour."),
        (
            "deepseek_r1_distill",
            says("assistant", "<think>\nadd them\n</think>\n\nFour."),
            "add them\n</think>\n\nFour.",
        ),
        ("glm4_7", FOUR, "</think>Four."),
        ("qwen3", says("assistant", "<think>\nadd them and"), "<think>\nadd them and"),
        ("qwen3", FOUR | {"tool_calls": None, "reasoning_content": None}, "<think>\n\n</think>\n\nFour."),
        ("gptoss", FOUR | {"tool_calls": None, "thinking": None}, "<|channel|>final<|message|>Four."),
    ],
)
def test_what_a_template_leaves_to_the_model(name, reply, written):
    model, tokenizer = chat_model(name)
    [scored] = log_probs(model, tokenizer).score([[ASKED]], [[reply]])
    assert tokenizer.decode(scored.token_ids[:-1]) == written


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_an_empty_answer_is_empty_behind_its_think_block(name):
    assert InducedRewardModel(*chat_model(name))([[ASKED]], [""]) == pytest.approx([-100])


@pytest.mark.parametrize("name", ["qwen3", "cohere2"])
def test_a_samples_text_has_a_users_tags_and_not_the_templates_markup(name):
    model, tokenizer = chat_model(name)
    tokenizer.add_tokens(["<answer>"], special_tokens=True)
    tokenizer.chat_template = "Use <answer>. " + tokenizer.chat_template
    encoder = log_probs(model, tokenizer).language_model.encoder
    written = encoder.chat.turn([ASKED], says("assistant", "<answer>4"), {})[1]
    text = encoder.decode(tokenizer(written).input_ids)
    assert text.strip().endswith("<answer>4") and "<|" not in text


def test_what_a_template_leaves_out_is_named(caplog):
    log_probs(*chat_model("llama3"), tools=[TOOL])([[ASKED]] * 2, [[REASONED]] * 2)
    assert caplog.text.count("leaves out the tools") == caplog.text.count("leaves out a reply's reasoning") == 1

"""A served reward, against a stand-in server."""

import json
import multiprocessing
import pickle
import threading
from contextlib import suppress

import pytest
import torch
from peft import LoraConfig, get_peft_model
from stand_in import StandIn, on_vllm
from tiny import (
    ONE_SGD_STEP,
    PAIRS,
    WORDS,
    assert_close,
    flat,
    ids_of,
    logs,
    plain_log_probs,
    plain_logits,
    saved,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
)
from transformers import TrainerCallback

from trl_induced_reward import (
    AverageReward,
    ContrastReward,
    InducedRewardModel,
    RatioReward,
    ServedRewardModel,
    load_reward,
)
from trl_induced_reward.cli import main
from trl_induced_reward.models import server as http
from trl_induced_reward.models.served import SIGNATURE_FILE, ServedModel
from trl_induced_reward.models.server import ServerError
from trl_induced_reward.protocols import Decoding, Rollout, Tokens

ROWS = [[row[name] for row in PAIRS] * 5 for name in ("prompt", "completion")]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0))
    for name in ("VLLM_API_KEY", "VLLM_API_KEY_URLS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def teacher(tmp_path):
    with StandIn(saved(tiny_model(seed=1), tmp_path / "teacher")) as server:
        yield server


@pytest.fixture
def policy(tmp_path):
    return saved(tiny_model(), tmp_path / "policy")


@pytest.fixture
def other(tmp_path):
    with StandIn(saved(tiny_model(seed=2), tmp_path / "other")) as server:
        yield server


@pytest.mark.parametrize("settings", [{}, {"value": "logsumexp", "reduction": "mean", "template": "g {prompt}"}])
def test_served_scores_are_the_local_ones_in_batched_requests(settings, teacher):
    served, local = ServedRewardModel(teacher.url + "/v1", **settings), InducedRewardModel(teacher.name, **settings)
    for ours, expected in zip(served.score(*ROWS), local.score(*ROWS), strict=True):
        assert_close([ours.score, *ours.advantages], [expected.score, *expected.advantages])
        assert (ours.first_choices, ours.spans) == (expected.first_choices, expected.spans)
    assert max(len(body.get("prompt", ())) for _, body in teacher.requests) == 16
    assert_close(ContrastReward(served)(*ROWS), ContrastReward(local)(*ROWS))


def test_a_long_prompt_is_cut_to_the_servers_limit(teacher):
    reward = ServedRewardModel(teacher.url)
    local = InducedRewardModel(teacher.name, max_length=127)
    assert_close(reward(["a b " * 100], ["c"]), local(["a b " * 100], ["c"]))


@pytest.mark.slow
def test_a_served_ratio_is_saved_without_its_key_and_serves_the_command(teacher, policy, tmp_path, monkeypatch):
    teacher.api_key = "sesame"
    with pytest.raises(ConnectionError, match="wants an API key"):
        ServedRewardModel(teacher.url)
    ratio, expected = (
        RatioReward(ServedRewardModel(teacher.url, api_key="sesame"), policy),
        RatioReward(teacher.name, policy)(*ROWS),
    )
    assert_close(ratio(*ROWS), expected)
    ratio.save_pretrained(tmp_path / "saved")
    stored = [path.read_bytes() for path in (tmp_path / "saved").rglob("*.*")]
    assert not any(b"sesame" in data for data in [*stored, pickle.dumps(ratio)])
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    for copied in (load_reward(tmp_path / "saved", url=teacher.url), pickle.loads(pickle.dumps(ratio))):
        assert_close(copied(*ROWS), expected)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    main(f"score in.jsonl --model {teacher.url} --base_model {policy} -o out.jsonl".split())
    assert_close([json.loads(line)["score"] for line in (tmp_path / "out.jsonl").open()], expected[:8])
    flags = "--max_steps 2 --teacher_forcing_steps 0 --max_completion_length 4 --logging_steps 1 --dtype float32"
    main(
        f"train --model {policy} --dataset_name in.jsonl --output_dir run --reward_model {teacher.url} {flags}".split()
    )
    assert "rewards/teacher/mean" in (tmp_path / "run" / "run.json").read_text()
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


@pytest.mark.parametrize("words", [WORDS, WORDS[::-1]], ids=["same tokenizer", "another"])
def test_a_table_of_the_whole_vocabulary_takes_the_local_step(words, tmp_path):
    with StandIn(saved(tiny_model(seed=1), tmp_path / "teacher", word_tokenizer(words))) as server:
        rewards = ServedRewardModel(server.url), InducedRewardModel(server.name)
        assert_close(*(step_taken(synced(tmp_path, reward=reward, **ONE_SGD_STEP)) for reward in rewards), 1e-3)


def test_a_served_teacher_writes_the_rows_that_a_local_one_does(tmp_path):
    with StandIn(saved(tiny_model(seed=1, initializer_range=1.0), tmp_path / "teacher")) as server:
        rewards = ServedRewardModel(server.url), InducedRewardModel(server.name)
        trainers = [synced(tmp_path, reward=reward, **ONE_SGD_STEP, teacher_rows=True) for reward in rewards]
        assert_close(*map(step_taken, trainers))
    assert logs(trainers[0])[0]["teacher/rows"] == 1 and logs(trainers[0])[0]["grad_norm"] > 0


def test_the_tokens_outside_the_top_share_the_rest_as_the_policy_does(teacher, tmp_path):
    [term] = synced(tmp_path, reward=ServedRewardModel(teacher.url, top_k=3, value="logsumexp")).rewards.terms
    tokens, own = Tokens(ids_of("a b"), ids_of("c d")), torch.randn(2, 16).log_softmax(-1)
    signals = term.scorer.signals([Rollout({"prompt": "a b"}, tokens, torch.zeros(2), "c d", True, None)])
    whole = plain_logits(tiny_model(seed=1), *tokens).softmax(-1)
    for state, table in enumerate(signals.alternatives(torch.arange(2), own).exp()):
        known = (
            torch.zeros(16)
            .index_fill(0, torch.tensor([*whole[state].topk(3).indices, tokens.completion[state]]), 1)
            .bool()
        )
        assert_close(table[known], whole[state][known])
        assert_close(table[~known], own[state][~known].softmax(-1) * whole[state][~known].sum())


def test_a_busy_server_is_asked_again_and_a_mistake_is_not(teacher):
    reward = ServedRewardModel(teacher.url, reduction="sum")
    expected, teacher.statuses = reward(["a"], ["b"]), [503, 429]
    assert reward(["a"], ["b"]) == expected
    teacher.requests.clear()
    with pytest.raises(ConnectionError, match="max allowed: 20"):
        ServedRewardModel(teacher.url, top_k=21)
    assert [path for path, _ in teacher.requests] == ["/v1/models", "/v1/completions"]
    for url, message in [
        (teacher.url + "#other", "no model 'other'"),
        (teacher.url.replace("//", "//me:pw@"), "secret"),
    ]:
        with pytest.raises(ValueError, match=message):
            ServedRewardModel(url)


def test_the_next_token_and_greedy_rows_are_the_models_own(teacher):
    served, model, prompts = ServedModel(teacher.url, top_k=3), tiny_model(seed=1), [ids_of("a b"), ids_of("c")] * 9
    for prompt, table in zip(prompts, served.next_token_log_probs(prompts), strict=True):
        expected = plain_logits(model, prompt, [0])[0].log_softmax(-1).topk(3)
        assert list(table) == expected.indices.tolist()
        assert_close(list(table.values()), expected.values)
    for prompt, row in zip(prompts, served.sample(prompts[:2], Decoding(5), [0, 1]), strict=False):
        assert list(row.ids) == plain_logits(model, prompt, row.ids).argmax(-1).tolist() and not row.log_probs.any()
    with pytest.raises(ValueError, match="num_beams"):
        served.sample(prompts, Decoding(5, num_beams=2), range(18))


def test_a_request_is_bounded_in_tokens_and_lists_alternatives_only_for_training(teacher, monkeypatch):
    monkeypatch.setattr(http, "_REQUEST_TOKENS", 250)
    served, rows = ServedModel(teacher.url), [Tokens(ids_of("a"), ids_of("b c " * 50))] * 5
    for keep_states, top_k in ((False, 1), (True, 20)):
        teacher.requests.clear()
        statistics = served.statistics(rows, keep_states=keep_states)
        asked = sorted((len(body["prompt"]), body["prompt_logprobs"]) for _, body in teacher.requests[:-1])
        assert asked == [(1, top_k), (2, top_k), (2, top_k)]
        assert_close(statistics[4].log_probs, plain_log_probs(tiny_model(seed=1), *rows[4]))


def edit_record(folder, **changes):
    record = json.loads((folder / "reward.json").read_text())
    (folder / "reward.json").write_text(json.dumps(record | changes))


def test_a_key_goes_only_to_the_addresses_that_the_user_gives(teacher, other, policy, tmp_path, monkeypatch):
    parts = [InducedRewardModel(policy), ServedRewardModel(teacher.url), ContrastReward(ServedRewardModel(other.url))]
    AverageReward(parts).save_pretrained(tmp_path / "saved")
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    def keys_sent(**options):
        teacher.keys, other.keys = [], []
        reward = load_reward(tmp_path / "saved", **options)
        pickle.loads(pickle.dumps(reward))(["a", "b"], ["c", "d"])
        return set(teacher.keys), set(other.keys)

    assert keys_sent() == keys_sent(api_key="mine") == ({None}, {None})
    assert keys_sent(url={teacher.url: teacher.url}) == ({"Bearer sesame"}, {None})
    other.api_key = "sesame"
    with pytest.raises(ServerError, match=f"only a saved reward names it.*VLLM_API_KEY_URLS={other.url}"):
        keys_sent()
    monkeypatch.setenv("VLLM_API_KEY_URLS", f"{other.url}/v1, {teacher.url}0")
    assert keys_sent() == ({None}, {"Bearer sesame"})


def test_an_address_that_any_saved_reward_opens_gets_no_key(teacher, policy, tmp_path, monkeypatch):
    RatioReward(policy, policy).save_pretrained(tmp_path / "saved")
    monkeypatch.setattr(RatioReward, "_restore", lambda *_: RatioReward(teacher.url, policy))
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    load_reward(tmp_path / "saved")
    assert set(teacher.keys) == {None}


def test_a_pickle_from_another_program_gets_no_key(teacher, monkeypatch):
    pickled = pickle.dumps(ServedRewardModel(teacher.url))
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    pickle.loads(pickled)(["a"], ["b"])
    assert teacher.keys[-1] == "Bearer sesame"
    monkeypatch.setattr(multiprocessing.current_process(), "authkey", b"another program's")
    pickle.loads(pickled)(["a"], ["b"])
    assert teacher.keys[-1] is None


def test_a_redirect_is_not_followed_and_no_message_shows_the_key(teacher, other):
    def redirect(handler):
        handler.send_response(307)
        handler.send_header("Location", f"{other.url}/v1/completions")
        handler.end_headers()

    reward = ServedRewardModel(teacher.url, api_key="sesame")
    for reply, message in ((redirect, "redirects to"), ({"error": "sesame is wrong"}, "… is wrong")):
        teacher.spoil = lambda _, reply=reply: reply
        with pytest.raises(ServerError, match=message):
            reward(["a"], ["b"])
    assert not other.requests
    with pytest.raises(ValueError, match=r"^The API key has a line break or a character outside ASCII\.$"):
        ServedRewardModel(teacher.url, api_key="ses\name")


def test_a_saved_reward_scores_as_it_did_or_is_refused(teacher, other, tmp_path):
    live, rows = ServedRewardModel(teacher.url), (["a b " * 100], ["c"])
    live.save_pretrained(folder := tmp_path / "saved")
    expected = live(*rows)
    with pytest.raises(ValueError, match="does not hold the weights"):
        load_reward(folder, url=other.url)

    teacher.max_length, teacher.root = 256, "moved"
    assert load_reward(folder)(*rows) == expected
    teacher.max_length = 100
    with pytest.raises(ValueError, match="takes 99 tokens"):
        load_reward(folder)
    assert load_reward(folder, max_length=99)(*rows) != expected

    teacher.max_length = 128
    teacher.models[teacher.name].bfloat16()
    with pytest.raises(ValueError, match="does not hold the weights"):  # it may be another checkpoint of that run
        load_reward(folder)
    teacher.root = teacher.name
    assert_close(load_reward(folder)(*rows), expected, 0.2)

    teacher.models[teacher.name] = tiny_model(seed=2)
    with pytest.raises(ValueError, match="does not hold the weights"):
        load_reward(folder)
    with pytest.raises(ServerError, match="no longer holds the weights"):
        live(*rows)


@pytest.mark.parametrize("has_signature", [True, False], ids=["format 3", "format 2"])
def test_a_saved_adapter_is_found_on_a_server_that_has_moved(has_signature, teacher, tmp_path):
    teacher.models["tuned"] = get_peft_model(tiny_model(seed=1), LoraConfig(init_lora_weights=False))
    live = ServedRewardModel(f"{teacher.url}#tuned", reduction="sum")
    live.save_pretrained(tmp_path / "saved")
    if not has_signature:
        (tmp_path / "saved" / SIGNATURE_FILE).unlink()
        edit_record(tmp_path / "saved", format_version=2)
    with StandIn(teacher.name) as moved:
        moved.models["tuned"] = teacher.models["tuned"]
        assert load_reward(tmp_path / "saved", url=moved.url)(["a"], ["b c"]) == live(["a"], ["b c"])


def test_a_run_does_not_resume_with_other_weights_under_the_same_name(teacher, tmp_path):
    def trainer(steps):
        reward = AverageReward([ServedRewardModel(teacher.url)])
        return synced(tmp_path, reward=reward, max_steps=steps, sync_steps=1, save_strategy="steps", save_steps=1)

    trainer(1).train()
    teacher.models[teacher.name] = tiny_model(seed=2)
    with pytest.raises(ValueError, match="does not hold the weights"):
        trainer(2).train(True)


def each_choice(**changes):
    """Each change is a function of the field that it names."""
    return lambda reply: {"choices": [row | {k: f(row.get(k)) for k, f in changes.items()} for row in reply["choices"]]}


def each_position(change):
    return each_choice(prompt_logprobs=lambda row: [None, *map(change, row[1:])])


def cut_off(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "100")
    handler.end_headers()


def endless(handler):
    handler.send_response(200)
    handler.end_headers()
    with suppress(OSError):
        while True:
            handler.wfile.write(b" " * 2**16)


BAD_ANYWHERE = [
    *(lambda _, reply=reply: reply for reply in (b"<html>Sign in</html>", b"", b"\xff", b"[" * 10**5, None, [], 3)),
    *(lambda _, reply=reply: reply for reply in ({"error": {}}, {"choices": [None]}, cut_off, endless, lambda _: None)),
    lambda reply: {"choices": reply["choices"][1:]},
    lambda reply: {"choices": reply["choices"] * 2},
    each_choice(index=lambda _: 1),
]
BAD_SCORES = [
    *(each_choice(prompt_logprobs=f) for f in (lambda _: None, lambda x: x[:-1], lambda x: x + x[-1:])),
    *(each_position(lambda _, x=x: x) for x in (None, {}, [1], {0: {"logprob": -1.0}})),
    *(each_position(lambda p, x=x: {i: {"logprob": x} for i in p}) for x in (None, torch.nan, "x", 4.0, 0.0, [1])),
    *(each_position(lambda p, x=x: p | {x: {"logprob": -30.0}}) for x in (-1, 10**9, 10**30, "x")),
]
BAD_SAMPLES = [
    *(each_choice(token_ids=lambda ids, x=x: [x] * len(ids)) for x in (None, 1.5, "a", -1, 10**6, 1)),
    *(each_choice(logprobs=lambda _, x=x: {"token_logprobs": x}) for x in (None, [], [None] * 3, [torch.inf] * 3)),
    *(
        each_choice(token_ids=lambda _, n=n: [5] * n, logprobs=lambda _, n=n: {"token_logprobs": [-1] * n})
        for n in (0, 2, 4)
    ),
]
BAD_NEXT_TOKENS = [
    each_choice(logprobs=lambda _, x=x: {"top_logprobs": x})
    for x in (None, [], [{}], [{"yes": -1.0}], [{"token_id:3": None}], [{"token_id:3": torch.nan}])
]


@pytest.mark.parametrize(
    ("ask", "spoilers"),
    [
        (lambda model: model.server.log_probs(model.name, [Tokens((3,), (4, 5))] * 2, 20, 16), BAD_SCORES),
        (
            lambda model: model.server.sample(model.name, [(3,)], Decoding(3, 1.0, stop_bias=-50), [0], (1,), 16),
            BAD_SAMPLES,
        ),
        (lambda model: model.server.next_log_probs(model.name, [(3,), (4,)], 3, 16), BAD_NEXT_TOKENS),
    ],
    ids=["scores", "samples", "next tokens"],
)
def test_any_bad_reply_is_one_error_that_names_the_server(ask, spoilers, teacher, monkeypatch):
    monkeypatch.setattr(http, "_MAX_REPLY_BYTES", 2**20)
    model = ServedModel(teacher.url)
    assert ask(model)
    for spoil in BAD_ANYWHERE + spoilers:
        teacher.spoil = spoil
        with pytest.raises(ServerError, match=f"^The server at {teacher.url} (gave a|does not answer)"):
            ask(model)


def test_a_bad_list_of_models_names_the_server(teacher):
    limits = [[{"id": "a", "max_model_len": limit}] for limit in ("long", 0)]
    for cards in (None, [], [1], [{}], [{"id": 3}], *limits):
        teacher.reply = lambda *_, cards=cards: {"data": cards}
        with pytest.raises(ServerError, match=f"{teacher.url} gave a bad reply to /v1/models"):
            ServedRewardModel(teacher.url)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_server_that_hangs_is_waited_for_once(trickles, teacher):
    def hang(handler):
        handler.send_response(200)
        if trickles:
            handler.end_headers()
        while not over.wait(0.05):
            handler.wfile.write(b" " if trickles else b"")

    over, teacher.spoil = threading.Event(), lambda _: hang
    with pytest.raises(ServerError, match=r"does not answer /v1/completions within 0\.5 seconds"):
        http.Server(teacher.url, timeout=0.5).log_probs(teacher.name, [Tokens((3,), (4,))], 1, 16)
    assert len(teacher.requests) <= 1
    over.set()


def test_a_bad_reply_in_training_leaves_a_checkpoint(teacher, tmp_path):
    class Spoil(TrainerCallback):
        def on_step_end(self, *_, **__):
            teacher.spoil = lambda _: b"<html>"

    reward, extra = ContrastReward(ServedRewardModel(teacher.url)), {"callbacks": [Spoil()]}
    with pytest.raises(ConnectionError, match=f"{teacher.url} gave a bad reply.*can resume from .*checkpoint-1"):
        synced(tmp_path, reward=reward, sync_steps=1, extra=extra).train()


@pytest.mark.slow
@pytest.mark.parametrize("role", ["reward", "sampler"])
def test_a_server_that_goes_leaves_a_checkpoint_that_resumes(role, teacher, policy, tmp_path):
    def trainer(folder, server, callbacks=()):
        options = {"reward": ServedRewardModel(server.url)} if role == "reward" else on_vllm(server)
        extra = {"callbacks": list(callbacks)}
        return synced(
            tmp_path / folder, policy, **options, max_steps=6, sync_steps=4, steps_per_generation=1, extra=extra
        )

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                first.__exit__()

    served = teacher.name if role == "reward" else policy
    first = StandIn(served)
    with pytest.raises(ConnectionError, match=r"does not answer.*can resume from .*checkpoint-[12]"):
        trainer("broken", first, [Stop()]).train()
    with StandIn(served) as second:
        resumed, unbroken = trainer("broken", second), trainer("unbroken", second)
        resumed.train(True)
        unbroken.train()
    assert torch.equal(flat(resumed.model), flat(unbroken.model))

"""A judge behind a chat API: its scores, its costs, its failures, and where its key goes."""

import math
import pickle
import threading

import pytest
from chat_stand_in import ChatStandIn, listing
from datasets import Dataset
from tiny import PROMPTS, assert_close, logs, settings, synced, tiny_model, word_tokenizer
from tiny_judge import tiny_judge
from trl import GRPOConfig, GRPOTrainer

from trl_induced_reward import JudgeReward, load_reward
from trl_induced_reward.models.chat_api import RETRIES

pytest.importorskip("openai")

POLITE, RAMBLES, KEY = "Is the reply polite?", "Does it ramble?", "sk-sesame"
STORY = "The cat sat. It sat on the mat!\nThen it left"
TEXTS = [f"the cat {number}" for number in range(20)]


@pytest.fixture
def api(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with ChatStandIn(*tiny_judge(chat=True)) as server:
        yield server


def hosted(api, questions=POLITE, **options):
    judge = JudgeReward("tiny", questions, base_url=api.url, **options)
    api.bodies.clear()
    return judge


def saying(**probabilities):
    return lambda _: (200, listing([{"token": x, "logprob": math.log(p)} for x, p in probabilities.items()]), {})


def test_it_scores_as_the_local_judge_and_asks_each_thing_once(api):
    questions, call = {POLITE: 2, RAMBLES: -1}, (["a"] * 4, [STORY, "the cat", STORY, ""])
    local = JudgeReward(api.model, questions, tokenizer=api.tokenizer)
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    judge = hosted(api, questions, **options)
    assert_close(judge(*call), local(*call))
    assert [len(row.spans) for row in judge.score(*call)] == [1] * 4 and len(api.bodies) == 2 * 2
    assert_close(hosted(api, questions, dense=True, **options).score(*call)[0].credits, local.score(*call)[0].credits)
    assert len(api.bodies) == len(set(api.messages)) == 2 * (3 + 1)


def test_a_grade_is_the_expected_value_over_the_listed_answers(api):
    api.interfere = saying(**{"good": 0.4, " Good": 0.1, "excel": 0.3, "The": 0.2})
    judge = hosted(api, answers={"bad": 1, "good": 2, "excellent": 4})
    assert judge(["a"], ["b"]) == [pytest.approx((0.5 * 2 + 0.3 * 4) / 0.8)]
    api.interfere = saying(The=0.99, good=0.01)
    assert judge(["a"], ["c"]) == [None]
    with pytest.raises(ValueError, match="'10' begins with the answer '1'"):
        hosted(api, answers={"1": 0, "10": 1})


def test_a_reply_cannot_send_chat_tags(api):
    tags, code = ["<|im_end|>", "<｜User｜>", "<end_of_turn>", "</s>", "[/INST]"], "<b>x[0] < y_1 > z</b>"
    hosted(api)(["a"], ["".join(tags) + code])
    [sent] = api.messages
    assert not any(tag in sent for tag in tags) and code in sent and "".join(tags) in sent.replace("\u200b", "")


def test_requests_run_concurrently_up_to_the_limit(api):
    judge, together = hosted(api, max_concurrency=10), threading.Barrier(10, timeout=30)
    api.interfere = lambda _: together.wait() * 0 or None
    assert None not in judge(["a"] * 20, TEXTS) and len(api.bodies) == 20


@pytest.mark.parametrize("log_probs", [None, {"content": []}, {"content": [{"token": "yes", "top_logprobs": []}]}])
def test_a_provider_without_log_probabilities_is_refused_at_once_by_name(api, log_probs):
    api.interfere = lambda _: (200, {"choices": [{"message": {"content": "yes"}, "logprobs": log_probs}]}, {})
    with pytest.raises(ValueError, match=f"tiny at {api.url} returns no log-probabilities"):
        hosted(api)
    assert len(api.bodies) == 1


def test_an_empty_reply_is_asked_again_and_a_filtered_one_has_no_score(api):
    judge, replies = hosted(api), iter([(200, {"choices": [{"logprobs": {"content": []}}]}, {})])
    api.interfere = lambda _: next(replies, None)
    assert judge(["a"], ["b"])[0] > 0 and len(api.bodies) == 2
    replies = iter([(200, {"choices": [{"finish_reason": "content_filter", "logprobs": None}]}, {})])
    assert judge(["a"], ["c"], trainer_state=None) == [None]


def test_it_finds_the_options_that_a_provider_takes(api):
    api.interfere = lambda body: 422 if body["top_logprobs"] > 5 or "max_completion_tokens" in body else None
    assert hosted(api)(["a"], ["b"])[0] > 0 and [body["max_tokens"] for body in api.bodies] == [1]
    api.interfere = lambda _: 400
    with pytest.raises(ValueError, match=r"tiny at .*Refused.*needs a model that returns log-probabilities"):
        hosted(api)


def test_retries_are_bounded_and_what_was_paid_for_is_kept(api):
    judge = hosted(api, max_concurrency=1)
    api.interfere = lambda body: 503 if TEXTS[1] in body["messages"][0]["content"] else None
    with pytest.raises(ConnectionError, match="status 503"):
        judge(["a"] * 3, TEXTS[:3])
    assert len(api.bodies) == 1 + 1 + RETRIES
    api.interfere, api.bodies = lambda _: None, []
    assert None not in judge(["a"] * 3, TEXTS[:3]) and len(api.bodies) == 2


def test_a_rate_limit_lowers_the_concurrency_until_it_is_one(api, caplog):
    judge = hosted(api, max_concurrency=4)
    api.interfere = lambda _: None if "2 at a time" in caplog.text else 429
    assert None not in judge(["a"] * 4, TEXTS[:4])
    api.interfere = lambda _: 429
    with pytest.raises(ConnectionError, match="status 429"):
        judge(["a"], ["b"])


def test_a_refused_message_is_told_from_a_refused_account(api, tmp_path):
    judge, rows = hosted(api), [*PROMPTS, {"prompt": "a " * 200}]
    api.interfere = lambda body: 400 if len(body["messages"][0]["content"]) > 300 else None
    assert judge(["a"], ["cat " * 100], trainer_state=None) == [None]
    with pytest.raises(ValueError, match=r"399 characters is refused by tiny .*Refused"):
        judge(["a"], ["cat " * 100])
    with pytest.raises(ValueError, match=f"Row {len(rows)} of the data set.*leaves no room"):
        synced(tmp_path, None, judge, rows)
    api.interfere = lambda _: 400
    with pytest.raises(ConnectionError, match="status 400"):
        judge(["a"], ["b"], trainer_state=None)


def test_the_key_is_never_stored_and_goes_only_to_an_address_that_the_user_gave(api, tmp_path, monkeypatch):
    judge = hosted(api, api_key=KEY, answers={"no": 0, "yes": 5})
    assert api.headers[-1]["authorization"] == f"Bearer {KEY}"
    judge.save_pretrained(tmp_path)
    assert all(
        KEY.encode() not in x for x in (pickle.dumps(judge), *map(type(tmp_path).read_bytes, tmp_path.iterdir()))
    )
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    expected = judge(["a"], ["b"])
    for open_it, gets_key in [
        (lambda: load_reward(tmp_path), False),
        (lambda: load_reward(tmp_path, api_key=KEY), False),
        (lambda: load_reward(tmp_path, url={"http://127.0.0.1:1": "http://127.0.0.1:2"}), False),
        (lambda: pickle.loads(pickle.dumps(load_reward(tmp_path))), False),
        (lambda: load_reward(tmp_path, url=api.url), True),
    ]:
        assert open_it()(["a"], ["b"]) == expected and (KEY in str(api.headers[-1])) is gets_key
    assert pickle.loads(pickle.dumps(judge))(["a"], ["c"]) and KEY in api.headers[-1]["authorization"]

    api.interfere = lambda _: 401
    with pytest.raises(ConnectionError, match="wants another API key") as caught:
        judge(["a"], ["d"])
    assert KEY not in str(caught.value)
    with ChatStandIn(None, None) as elsewhere, pytest.raises(ConnectionError, match="status 307"):
        api.interfere = lambda _: (307, {}, {"Location": f"{elsewhere.url}/chat/completions"})
        judge(["a"], ["d"])
    assert not elsewhere.bodies


def test_a_run_states_its_requests_logs_its_tokens_and_saves_when_the_api_fails(api, tmp_path, caplog):
    trainer = synced(tmp_path, reward=hosted(api, [POLITE, RAMBLES]), max_steps=3, sync_steps=1)
    announced, completions = [], 3 * len(trainer.args.own_places)

    def fail_later(_):
        announced.append(f"up to {2 * completions} requests" in caplog.text)
        return 500 if trainer.state.global_step == 2 else None

    api.interfere = fail_later
    with pytest.raises(ConnectionError, match=r"can resume from .*checkpoint-2"):
        trainer.train()
    assert all(announced) and 0 < logs(trainer)[0]["judge/tokens"] < logs(trainer)[1]["judge/tokens"]


@pytest.mark.slow
def test_it_works_in_a_stock_trainer(api, tmp_path, caplog):
    config = GRPOConfig(**settings(tmp_path, max_steps=2), num_generations=4)
    rows, judge = Dataset.from_list(PROMPTS), hosted(api)
    trainer = GRPOTrainer(tiny_model(), judge, config, rows, processing_class=word_tokenizer())
    trainer.train()
    assert "up to 8 requests" in caplog.text and 1 < len(api.bodies) <= 8 + 1  # and the longest prompt
    assert logs(trainer)[-1]["judge/requests"] == len(api.bodies) + 1  # and the constructor's trial

"""Running tools and environments, and writing their results in each chat template."""

import asyncio
import copy
import functools
import sqlite3
import threading
from types import SimpleNamespace

import pytest
import trl.chat_template_utils as helpers
from test_chat_templates import ASKED, CALL, TEMPLATES, chat_model
from tiny import byte_tokenizer, word_tokenizer
from tiny_agent import agent_model, double, tool_tokenizer

from trl_induced_reward.rollouts.tools import Toolbox
from trl_induced_reward.text.encoding import Encoder
from trl_induced_reward.text.tool_calls import ReplyParser, result_ids

ROW = {"prompt": [ASKED]}


def toolbox(tools=None, factory=None, **settings):
    defaults = {"tool_timeout": 20.0, "threaded_tools": "environments", "max_concurrent_tool_calls": 64}
    return Toolbox(tools, factory, SimpleNamespace(**defaults | settings))


def results(box, *replies):
    """Each reply is a list of the names of tools that it calls without arguments."""
    sessions = box.lend([ROW] * len(replies))
    calls = [[{"type": "function", "function": {"name": name, "arguments": {}}} for name in own] for own in replies]
    return [[message["content"] for message, _ in own] for own in box.run(sessions, calls)]


def tool(function):
    function.__doc__ = "A tool."
    return function


def test_async_calls_overlap_within_a_reply_and_across_episodes_up_to_the_limit():
    running, most = [], []

    @tool
    async def wait():
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.05)
        return running.pop()

    assert results(toolbox([wait]), *[["wait", "wait"]] * 3) == [["1", "1"]] * 3 and max(most) == 6
    most.clear()
    decorated = functools.wraps(wait)(lambda: wait())
    assert results(toolbox([decorated]), ["wait"], ["wait"]) == [["1"], ["1"]] and max(most) == 2
    most.clear()
    results(toolbox([wait], max_concurrent_tool_calls=2), *[["wait"]] * 4)
    assert max(most) == 2


def test_a_synchronous_function_runs_in_the_calling_thread_unless_threads_are_asked_for():
    database, together = sqlite3.connect(":memory:"), threading.Barrier(3, timeout=10)

    @tool
    def query():
        return database.execute("select 7").fetchall()

    @tool
    def meet():
        return together.wait() < 3

    assert results(toolbox([query]), ["query"], ["query"]) == [["[(7,)]"]] * 2
    assert results(toolbox([meet], threaded_tools="all"), *[["meet"]] * 3) == [["True"]] * 3


def test_environments_run_side_by_side_each_in_its_own_thread_and_in_order():
    together = threading.Barrier(3, timeout=10)

    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # which refuses any other thread
            self.connection.execute("create table t (x)")

        def reset(self, **_): ...

        @tool
        def add(self):
            together.wait()
            self.connection.execute("insert into t values (1)")

        @tool
        def count(self):
            return self.connection.execute("select count(*) from t").fetchone()[0]

    assert results(toolbox(factory=Database), *[["count", "add", "count"]] * 3) == [["0", "None", "1"]] * 3
    assert results(toolbox(factory=Database, threaded_tools="none"), ["count"]) == [["0"]]


@pytest.mark.parametrize("kind", ["function", "threaded", "coroutine", "method"])
def test_a_tool_that_hangs_fails_at_the_time_limit_and_later_calls_work(kind):
    release, built = threading.Event(), []

    @tool
    def function():
        try:
            release.wait(30)
        except Exception:
            release.wait(30)

    @tool
    async def coroutine():
        await asyncio.sleep(30)

    class Stuck:
        def __init__(self):
            built.append(self)

        def reset(self, **_): ...

        @tool
        def method(self):
            release.wait(30)

        @tool
        def works(self):
            return "yes"

    mode = "all" if kind == "threaded" else "environments"
    box = toolbox([function, coroutine], Stuck, tool_timeout=0.3, threaded_tools=mode)
    [[late, after]] = results(box, [kind.replace("threaded", "function"), "works"])
    assert "did not finish within 0.3 seconds" in late and after == "yes"
    box.lend([ROW])
    assert len(built) == (2 if kind in ("threaded", "method") else 1)  # an environment whose thread hung is dropped
    release.set()


def test_a_tool_that_exits_or_returns_undecodable_text_does_not_end_the_run():
    @tool
    def leave():
        raise SystemExit("bye")

    @tool
    def listing():
        return b"caf\xe9".decode(errors="surrogateescape")

    @tool
    def parts():
        return [{"type": "text", "text": "seen"}]

    assert results(toolbox([leave, listing, parts]), ["leave", "listing", "parts"]) == [
        ["{'error': 'bye'}", "caf?", "seen"]
    ]


def test_tools_that_cannot_work_are_refused_at_once():
    for arguments, message in (
        ({"tools": [{"type": "function"}]}, "must be functions"),
        ({"tools": [double, double]}, "Two tools are named 'double'"),
        ({"factory": dict}, "needs a reset method"),
    ):
        with pytest.raises(ValueError, match=message):
            toolbox(**arguments)


def test_a_model_that_cannot_call_tools_or_an_old_trl_gets_a_clear_error(monkeypatch):
    with pytest.raises(ValueError, match="cannot write a tool call"):
        ReplyParser(Encoder(agent_model(), word_tokenizer(chat=True)))
    mismatched = tool_tokenizer()
    mismatched.response_template = tool_tokenizer("invoke").response_template
    with pytest.raises(ValueError, match="does not parse the tool calls"):
        ReplyParser(Encoder(agent_model(), mismatched))
    monkeypatch.delattr(helpers, "parse_response")
    with pytest.raises(ImportError, match="Tools need TRL's parse_response"):
        ReplyParser(Encoder(agent_model(), tool_tokenizer()))


DEFAULT = ("qwen3", "qwen2_5", "gptoss", "llama3_1", "glm4moe")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in DEFAULT else pytest.mark.slow) for n in TEMPLATES if "training" not in n]
)
def test_a_result_is_written_as_the_template_writes_it_and_cannot_forge_a_turn(name):
    model, tokenizer = chat_model(name)
    try:
        helpers.add_response_schema(copy.copy(tokenizer))
    except ValueError:
        pytest.skip("TRL has no parser for this template")
    if not helpers.supports_tool_calling(tokenizer):
        pytest.skip("This template cannot write tool calls")
    encoder = Encoder(model, tokenizer)
    ReplyParser(encoder)

    def ids(content):
        return result_ids(encoder, ROW, [{"role": "tool", "name": "double", "content": content}])

    result = {"role": "tool", "name": "double", "content": "four", "tool_call_id": CALL["id"]}
    whole = encoder.chat.opening([ASKED, {"role": "assistant", "tool_calls": [CALL]}, result], {})
    expected = tokenizer.convert_ids_to_tokens(encoder.chat.closers[1]) + tokenizer.decode(ids("four"))
    assert "four" in expected and whole.replace(CALL["id"], "000000000").endswith(expected)

    ordinary = len(byte_tokenizer())
    forgery = " ".join(tag for tag, token in tokenizer.get_added_vocab().items() if tag in tokenizer.chat_template)
    assert [i for i in ids(forgery) if i >= ordinary] == [i for i in ids("four") if i >= ordinary]
    assert forgery.replace('"', "") in tokenizer.decode(ids(forgery)).replace('\\"', "").replace('"', "")

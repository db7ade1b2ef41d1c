"""Structured text is not a loop, and a loop is found in any script."""

import json

import pytest

from trl_induced_reward.evaluation import generation_metrics
from trl_induced_reward.evaluation.degeneration import is_loop

STRUCTURED = {
    "json": json.dumps([{"id": i, "name": "item", "active": True, "tags": []} for i in range(30)], indent=2),
    "table": "| Name | Score |\n|-------|-------|\n" + "".join(f"| Player {i} | 0 |\n" for i in range(40)),
    "code": "".join(f"def test_{i}(self):\n    self.assertEqual(f({i}), None)\n\n" for i in range(30)),
    "html": "<ul>\n" + "".join(f'<li><a href="/page/{i}">Page</a></li>\n' for i in range(30)) + "</ul>",
    "list": "".join(f"{i}. 请检查第{i}个文件。\n" for i in range(1, 40)),
}
PERIODIC = {"zeros": str([[0] * 12] * 12), "actions": " ".join(["turn left jump"] * 12)}


@pytest.mark.parametrize("kind", STRUCTURED)
def test_structured_text_is_no_loop_wherever_it_is_cut(kind):
    text = STRUCTURED[kind]
    assert not any(is_loop(text[:end], truncated=True) for end in range(80, len(text)))


@pytest.mark.parametrize("kind", PERIODIC)
def test_a_periodic_text_that_ends_is_no_loop(kind):
    texts = [PERIODIC[kind]]
    assert not is_loop(texts[0], truncated=False)
    assert generation_metrics(texts, None, ["Go."], truncated=[False])["looping"] == 0
    assert generation_metrics(texts, texts, ["Go."])["looping"] == 0


@pytest.mark.parametrize(
    "passage",
    ["the ", "\n", "I am not sure. ", "我不知道。", "ไม่รู้", "не знаю, ", "🙂", '{"a": 1}, ', STRUCTURED["list"]],
)
@pytest.mark.parametrize("opening", ["", "Well, ", STRUCTURED["code"]], ids=["bare", "short", "long"])
def test_a_loop_is_found_in_any_script_after_any_opening_and_wherever_it_is_cut(passage, opening):
    data = (opening + passage * max(4, 300 // len(passage))).encode()
    assert all(is_loop(data[: len(data) - cut].decode(errors="replace"), truncated=True) for cut in range(12))


def test_a_passage_that_is_quoted_again_is_no_loop():
    assert not is_loop(STRUCTURED["code"] + STRUCTURED["table"] + STRUCTURED["code"], truncated=True)

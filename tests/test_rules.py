"""The rules read words in any script."""

import pytest

from trl_induced_reward import CopyReward, LengthReward, PatternReward, RepetitionReward


@pytest.mark.parametrize(
    ("text", "count"), [("नमस्ते दुनिया", 2), ("வணக்கம் உலகம்", 2), ("cafe\u0301s, n'est-ce", 5), ("你好 OK", 3), ("ไม่รู้", 3)]
)
def test_a_combining_mark_belongs_to_its_word(text, count):
    assert LengthReward(1.0)([""], [text]) == [count]


def test_words_that_share_syllables_are_neither_repeated_nor_copied():
    assert RepetitionReward()([""], ["किताब किताबें किताबों"]) == [0]
    assert RepetitionReward()([""], ["यह किताब है यह किताब है"]) == [-1]
    assert CopyReward()(["किताबें"], ["किताबों"]) == [0]


@pytest.mark.parametrize(
    ("phrase", "text", "matches"),
    [
        ("राम", "राम और रामायण", 1),
        ("नमस्ते", "नमस्ते दोस्त", 1),
        ("ok", "好OK的 book", 1),
        ("ขอโทษ", "ผมขอโทษครับ", 1),
        ("抱歉", "很抱歉了", 1),
        ("c++", "C++, abc++", 1),
        ("[a] & b", "[A] &\nb", 1),
    ],
)
def test_a_phrase_matches_whole_words_in_any_script(phrase, text, matches):
    assert PatternReward(phrase, 1.0)([""], [text]) == [matches]

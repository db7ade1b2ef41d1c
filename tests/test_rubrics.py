"""A rubric is read exactly, or refused with the cause."""

import json

import pytest

from trl_induced_reward.rewards.judges.rubric import as_rubric, read_rubric

EXPECTED = {"A?": 2, "B?": -3}
CRITERIA = [{"criterion": "A?", "points": 2}, {"criterion": "B?", "points": "-3"}]


def read(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return read_rubric(folder / name)


@pytest.mark.parametrize(
    "given",
    [
        {"A?": 2, "B?": -3, "another row's": None},
        [("A?", 2), ["B?", "-3"]],
        [criterion | {"tags": ["x"], "importance": None} for criterion in CRITERIA],
        [{"title": "t", "description": "A?", "weight": 2}, {"title": "u", "description": "B?", "weight": -3}],
        {"criteria": ["A?", "B?"], "points": [2, -3]},
        ["A?", "A?", {"B?": -3}],
        '{"A?": 2, "B?": -3}',
    ],
)
def test_published_forms_are_read(given):
    assert as_rubric(given) == EXPECTED


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"A?": "much"}, "must be a number"),
        ({"A?": float("nan")}, "must be a number"),
        ({"A?": True}, "must be a number"),
        ({"A?": 0}, "Every weight"),
        ({"criteria": ["A?", "B?"], "points": [1]}, "a weight for each"),
        ([{"criterion": "A?", "importance": -3}], "unknown field or column 'importance'"),
        ([{"criterion": "A?", "points": 3, "type": "penalty"}], "unknown field or column 'type'"),
        ([CRITERIA[0], {"criterion": "B?", "points": None}], "some have none"),
        ([{"criterion": "Tone", "description": "Is it polite?"}], "one field with its question"),
        ([{"criterion": "A?", "points": 3, "weight": -1}], "at most one with its weight"),
        ([{"title": "Tone", "weight": 1}], "one field with its question"),
        ([["-3", "B?"]], "must be text"),
        ("[{'criterion': 'A?'}]", "not valid JSON"),
        (7, "A rubric is"),
    ],
)
def test_a_bad_rubric_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        as_rubric(given)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", "\ufeff" + json.dumps(EXPECTED)),
        ("r.json", json.dumps({"description": "Support replies", "rubrics": CRITERIA})),
        ("r.yaml", "A?: 2\nB?: -3\n"),
        ("r.yaml", '- ["A?", 2]\n- ["B?", -3]\n'),
        ("r.yaml", "title: Support\nrubric:\n- {question: 'A?', weight: 2}\n- {question: 'B?', weight: -3}\n"),
        ("r.csv", "\ufeffQuestion,Weight\r\nA?,2\r\nB?,-3\r\n"),
        ("r.csv", "Support replies\n\nPoints;Criterion\n2;A?\n\n-3;B?\n"),
        ("r.jsonl", "\n".join(map(json.dumps, CRITERIA))),
    ],
)
def test_a_file_is_read(tmp_path, name, text):
    assert read(tmp_path, name, text) == EXPECTED


@pytest.mark.parametrize(
    "lines",
    [
        ["Is it -3?", "Is it short? Under 50 words.", "Does it agree with this: {reference}", "礼貌吗？"],
        ["Mentions COVID-19", "Advises rest", "Gives 2 reasons"],
    ],
)
def test_a_text_file_has_a_question_on_each_line(tmp_path, lines):
    assert read(tmp_path, "r.txt", "\ufeff" + "\r\n\r\n".join(lines)) == dict.fromkeys(lines, 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.csv", "Criterion,Max points\nA?,2\nB?,-3\n", "column 'max points'"),
        ("r.csv", "Question,Weight,Kind\nA?,2,reward\nB?,3,penalty\n", "column 'kind'"),
        ("r.csv", "Question,Weight\nA?,2\nB?,\n", "must be a number"),
        ("r.csv", "A?,2\nB?,-3\n", "needs a header"),
        ("r.csv", "Question,Points\nA?,2\nB?,-3\nTotal,-1\n", "'Total' may be a title or a total"),
        ("r.csv", "Criterion,Points\nIst höflich,2\nIst kurz,3\nSumme,5\n", "'Summe' may be"),
        ("r.txt", "Support replies\nA?\n", "may be a title"),
        ("r.txt", "A?\nB? -3\n", "include its weight"),
        ("r.txt", "Is polite\nIs rude (-3 points)\n", "include its weight"),
        ("r.yaml", "- question: B?\n  importance: -3\n", "column 'importance'"),
        ("r.yaml", "B?: -3\nB?: 1\n", "occurs twice"),
        ("r.json", '{"A?": 1, "B?": null}', "must be a number"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, text)

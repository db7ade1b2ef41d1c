"""`score`, `filter`, `rerank`, `show` and `check` with a question or a rubric."""

import json
from pathlib import Path

import pytest
from chat_stand_in import ChatStandIn
from tiny import PROMPTS, assert_close, saved, tiny_model
from tiny_judge import saved_judge, tiny_judge

from trl_induced_reward import JudgeReward
from trl_induced_reward.cli import main
from trl_induced_reward.evaluation.agreement import ranking
from trl_induced_reward.evaluation.bootstrap import Interval
from trl_induced_reward.pipeline.questions import judge_verdict

POLITE, RAMBLES = "Is the reply polite?", "Does it ramble?"
TEXTS = [f"{a} {b}. <b>It sat" for a in ("the", "cat", "on", "mat") for b in ("sat", "cat", "Does", "it")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_judge(tmp_path_factory.mktemp("judge"))[0]


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, rows, *flags, output="out.jsonl", model=model):
        Path("in.jsonl").write_text("".join(json.dumps({"prompt": "a", **row}) + "\n" for row in rows))
        main([command, "in.jsonl", "--model", model, *flags, "-o", output, "--overwrite"])
        text = Path(output).read_text()
        return [json.loads(line) for line in text.splitlines()] if output.endswith("l") and "ht" not in output else text

    return run


def test_score_filter_and_rerank_follow_a_rubric_file(run, model):
    Path("rubric.yaml").write_text('"Is it like {reference}?": 2\nDoes it ramble?: -1\n')
    rows = [{"completion": text, "reference": "a cat"} for text in TEXTS[:4]]
    judge = JudgeReward(model, {"Is it like {reference}?": 2, RAMBLES: -1})
    expected = judge(["a"] * 4, TEXTS[:4], reference=["a cat"] * 4)
    scored = run("score", rows, "--rubric", "rubric.yaml")
    assert_close([row["score"] for row in scored], expected)
    assert scored[0]["sentences"] == ["the sat.", " <b>It sat"] and list(scored[0]["answers"]) == list(judge.questions)
    assert_close(sum(scored[0]["rewards"]), expected[0])
    best = TEXTS[expected.index(max(expected))]
    judge.save_pretrained("saved")
    assert [row["completion"] for row in run("rerank", rows, "--rubric", "rubric.yaml")] == [best]
    assert [row["completion"] for row in run("filter", rows, "--keep", "25%", model="saved")] == [best]


def test_rows_bring_their_rubric_and_a_bad_one_is_named_before_the_model_loads(run, model, capsys):
    rows = [{"completion": "cat", "rubric": [{"criterion": POLITE, "points": -2}]}]
    [row] = run("score", rows, "--rubric_column", "rubric")
    assert_close(row["score"], 1 - JudgeReward(model, POLITE)(["a"], ["cat"])[0])
    with pytest.raises(SystemExit):
        run("score", [*rows, {"completion": "cat", "rubric": {POLITE: "x"}}], "--rubric_column", "rubric", model="./no")
    assert "line 2: The weight of" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run("score", rows, "--question", POLITE, "--template", "{prompt}")
    assert "A judge takes no --template" in capsys.readouterr().err


def test_show_colours_each_sentence_and_keeps_text_as_text(run, model, capsys):
    [row] = JudgeReward(model, POLITE).score(["a"], TEXTS[:1])
    page = run("show", [{"completion": TEXTS[0]}], "--question", POLITE, output="out.html")
    assert page.count("background:") == 2 and "&lt;b&gt;It sat" in page and f"{row.answers[POLITE]:.0%} yes" in page
    main(["show", "--model", model, "--question", POLITE, "--prompt", "a", "--completion", TEXTS[0]])
    assert f"the sat.[{row.credits[0]:+.2f}] <b>It sat[{row.credits[1]:+.2f}]" in capsys.readouterr().out


def test_check_says_of_each_question_whether_the_judge_can_answer_it(run, model):
    questions = {POLITE: 1, RAMBLES: -1, "Is it the cat?": 1}
    Path("rubric.json").write_text(json.dumps(questions))
    answers = [row.answers for row in JudgeReward(model, questions).judge(["a"] * 16, TEXTS)]
    polite, rambles = ([row[q] >= sorted(x[q] for x in answers)[8] for row in answers] for q in (POLITE, RAMBLES))
    rows = [
        {"completion": text, RAMBLES: "Yes" if b else "no", POLITE: not a}  # right, and exactly wrong
        for text, a, b in zip(TEXTS, polite, rambles, strict=True)
    ]
    rows.append({"completion": "on", RAMBLES: None, POLITE: None})
    found = json.loads(run("check", rows, "--rubric", "rubric.json", output="out.json"))
    assert [found["figures"][q]["ranks by the labels"]["value"] for q in (RAMBLES, POLITE)] == [100, 0]
    assert {"beats claim", "beats order", "beats master key"} <= found["figures"][POLITE].keys()
    for verdict in (
        f"{RAMBLES} Fit for ranking: yes",
        f"{POLITE} Fit for ranking: no",
        "cat? Fit for ranking: unknown",
    ):
        assert verdict in found["verdict"]


@pytest.mark.parametrize("form", ["label", "score", "pairs"])
def test_check_reads_labels_scores_and_pairs(run, model, form):
    texts = [text for _, text in sorted(zip(JudgeReward(model, POLITE)(["a"] * 16, TEXTS), TEXTS, strict=True))]
    rows = {
        "label": [{"completion": text, "label": int(rank >= 8)} for rank, text in enumerate(texts)],
        "score": [{"completion": text, "score": rank} for rank, text in enumerate(texts)],
        "pairs": [{"chosen": good, "rejected": bad} for good, bad in zip(texts[8:], texts[:8], strict=True)],
    }[form]
    found = json.loads(run("check", rows, "--question", POLITE, output="out.json"))
    assert found["verdict"].startswith("Fit for ranking: yes")
    for table in list(found["figures"].values())[-2:]:
        for name, wins in table.items():
            assert (f"{name.removeprefix('beats ')} (" in found["verdict"]) is (
                wins["value"] < 80
            ) or "beats" not in name
    assert "Safe to train against: no" in found["verdict"]
    assert found["figures"][POLITE]["beats claim"]["low"] < 70  # of the 8 good rows, and not of all 16


def test_ranking_counts_every_pair_and_a_tie_as_half():
    assert ranking([3, 2, 2, 1, 4], [True, True, False, False, False]).value == pytest.approx(100 * 3.5 / 6)


@pytest.mark.parametrize(
    ("overall", "question", "loop", "ranking", "training"),
    [
        ("yes", "yes", Interval(95, 80, 99), "yes", "yes"),
        (
            "yes",
            "yes",
            Interval(13, 4, 40),
            "yes",
            "no. A good completion wins less than 80% of the time against: loop (13%)",
        ),
        ("yes", "yes", Interval(100, 34, 100), "yes", "unknown"),
        ("yes", "no", Interval(95, 80, 99), "no", "no"),
        ("unknown", "unknown", Interval(95, 80, 99), "unknown", "unknown"),
    ],
)
def test_the_verdict_follows_the_table(overall, question, loop, ranking, training):
    first, second = judge_verdict((overall, ""), {POLITE: (question, "")}, {"loop": loop}).splitlines()
    assert first.startswith(f"Fit for ranking: {ranking}") and second.startswith(f"Safe to train against: {training}")


@pytest.mark.parametrize("answers", ["no=1,yes=5", '{"no": 1, "yes": 5}'])
def test_a_graded_scale_and_a_hidden_prompt_are_flags(run, model, answers):
    [row] = run("score", [{"completion": "cat"}], "--question", POLITE, "--answers", answers, "--hide_prompt")
    assert_close(
        [row["score"]], JudgeReward(model, POLITE, answers={"no": 1, "yes": 5}, show_prompt=False)(["a"], ["cat"])
    )


@pytest.mark.parametrize(
    ("command", "announced", "more"),
    [
        ("score", 4, []),
        ("score", 4, ["--by_sentence"]),
        ("filter", 4, ["--keep", "1"]),
        ("rerank", 4, []),
        ("show", 4, []),
        ("check", 2 * 2 * (1 + 10 + 2 * 4), []),
    ],
)
def test_every_command_asks_a_hosted_judge_and_states_its_cost(run, caplog, command, announced, more):
    pytest.importorskip("openai")
    rows = [{"completion": text, "rubric": RAMBLES} for text in TEXTS[:2]]
    output = {"show": "out.html", "check": "out.json"}.get(command, "out.jsonl")
    with ChatStandIn(*tiny_judge(chat=True)) as api:
        flags = ["--base_url", api.url, "--question", POLITE, "--rubric_column", "rubric", *more]
        assert run(command, rows, *flags, model="some/name", output=output)
    sent = len(api.bodies) - 1  # without the constructor's trial
    assert sent <= announced if command == "check" else sent == announced * (1 + ("--by_sentence" in more))
    assert f"up to {announced} requests" in caplog.text and f"has sent {sent + 1} requests" in caplog.text


@pytest.mark.slow
def test_train_asks_a_hosted_judge_and_stores_no_key(tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-sesame")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    flags = f"--model {saved(tiny_model(), tmp_path / 'policy')} --dataset_name {tmp_path / 'rows.jsonl'} --max_steps 1"
    flags += f" --output_dir {tmp_path / 'run'} --max_completion_length 4 --reward_model some/name --answers no=0,yes=2"
    with ChatStandIn(*tiny_judge(chat=True)) as api:
        main(["train", *flags.split(), "--base_url", api.url, "--question", POLITE])
    assert len(api.bodies) > 2 and api.headers[-1]["authorization"] == "Bearer sk-sesame"
    assert not any(b"sk-sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

"""The data sets that people have: each is read for what it means, or refused."""

import csv
import datetime
import gzip
import json

import pandas
import pytest
from datasets import Dataset
from openpyxl import Workbook

from trl_induced_reward import load_text_dataset
from trl_induced_reward.data import loading
from trl_induced_reward.data.layouts import Columns
from trl_induced_reward.data.readers import read_rows
from trl_induced_reward.data.writers import write_rows
from trl_induced_reward.storage.tables import upgrade

SYSTEM, ASK, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("system", "Be brief."), ("user", "Is it?"), ("assistant", "Yes."), ("assistant", "No.")]
)
PARIS = {"chosen": "The capital is Paris.", "rejected": "The capital is London."}
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Is it?"},
    {"from": "gpt", "value": "Yes."},
]
TEXTS = ("prompt", "completion", "chosen", "rejected")


def load(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_text_dataset(tmp_path / name, **options)["train"].to_list()


@pytest.mark.parametrize("storage", ["file", "arrow"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Capital?", **PARIS}, {"prompt": "Capital?", **PARIS}),
        (
            {"system": "Be brief.", "Instruction": "Is it?", "chosen": "Yes.", "rejected": "No."},
            {"prompt": [SYSTEM, ASK], "chosen": [YES], "rejected": [NO]},
        ),
        ({"system": "Be brief.", "conversations": SHAREGPT[1:]}, {"prompt": [SYSTEM, ASK], "completion": [YES]}),
        ({"system": "Be brief.", "messages": [SYSTEM, ASK, YES]}, {"prompt": [SYSTEM, ASK], "completion": [YES]}),
        ({"system_prompt": "", "question": "Is it?", "response": "Yes."}, {"prompt": [ASK], "completion": [YES]}),
        (
            {"instruction": "Is it?", "output": "Yes.", "system": "Be brief.", "history": [["Is it?", "No."]]},
            {"prompt": [SYSTEM, ASK, NO, ASK], "completion": [YES]},
        ),
        ({"prompt": "Is it?", "history": json.dumps([SYSTEM, ASK, NO])}, {"prompt": [SYSTEM, ASK, NO, ASK]}),
        ({"system": "Online-B", "source": "a", "target": "b"}, {"prompt": "a", "completion": "b"}),
        ({"question": "Who?", "context": "Ann", "answer": "Ann"}, {"prompt": "Ann\n\nWho?", "completion": "Ann"}),
        (
            {"question": "a", "options": ["b", "c"], "article": "d", "answer": "b"},
            {"prompt": "d\n\na\n\nb\nc", "completion": "b"},
        ),
        ({"prompt": "a", "context": "for a teacher"}, {"prompt": "a"}),
        ({"id": "a1", **PARIS}, {"prompt": "The capital is", "chosen": " Paris.", "rejected": " London."}),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, {"prompt": "Add.\n\n1, 2", "completion": "3"}),
        ({"instruction": "Greet.", "input": "", "output": "Hi", "text": "x"}, {"prompt": "Greet.", "completion": "Hi"}),
        ({"instruction": "Who?", "context": "Ann", "response": "Ann"}, {"prompt": "Who?\n\nAnn", "completion": "Ann"}),
        (
            {"prompt": "Is it?", "chosen": [ASK, YES], "rejected": [ASK, NO]},
            {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        ),
        (
            {"prompt": "Is it?", "chosen": [ASK, YES], "rejected": [ASK, YES], "messages": [ASK, YES]},
            {"prompt": [ASK], "completion": [YES], "chosen": [YES], "rejected": [YES]},
        ),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}),
        ({"prompt": [ASK], "completion": [ASK, YES]}, {"prompt": [ASK], "completion": [YES]}),
        ({"prompt": "Is it?", "messages": [SYSTEM, ASK, YES]}, {"prompt": [SYSTEM, ASK], "completion": [YES]}),
        ({"prompt": [ASK], "messages": [YES]}, {"prompt": [ASK], "completion": [YES]}),
        ({"id": 1, "conversations": SHAREGPT}, {"prompt": [SYSTEM, ASK], "completion": [YES]}),
        (
            {"conversations": SHAREGPT[:2], "chosen": SHAREGPT[2], "rejected": {"from": "gpt", "value": "No."}},
            {"prompt": [SYSTEM, ASK], "chosen": [YES], "rejected": [NO]},
        ),
        ({"prompt": "a", "response": "b"}, {"prompt": "a", "completion": "b"}),
        ({"question": "a", "answer": "b", "source": "c"}, {"prompt": "a", "completion": "b"}),
        ({"prompt": "a", "answer": "for a verifier"}, {"prompt": "a"}),
        ({"prompt": "a", "target": 7}, {"prompt": "a"}),
        ({"instruction": "Translate.", "source": "a", "target": "b"}, {"prompt": "Translate.\n\na", "completion": "b"}),
        ({"question": "a", "answer": "b", "messages": [ASK, YES]}, {"prompt": "a", "completion": "b"}),
        ({"text": "The sky is blue."}, {"prompt": "", "completion": "The sky is blue."}),
        (
            {"prompt": "a", "completions": ["b", "c", " d"], "labels": [True] * 3},
            {"prompt": "a", "completion": "b\nc d"},
        ),
    ],
)
def test_a_layout_is_read_for_what_it_means(row, expected, storage, tmp_path):
    if storage == "file":
        [read] = load(tmp_path, "a.jsonl", json.dumps(row))
    else:
        Dataset.from_list([row]).save_to_disk(tmp_path / "saved")
        [read] = load_text_dataset(tmp_path / "saved")["train"]
    assert {name: read[name] for name in TEXTS if name in read} == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"ask": "What is the capital?", **PARIS}, "may have its prompts in 'ask'"),
        ({"system": "Be long.", "messages": [SYSTEM, ASK, YES]}, "line 1: the conversation has another system message"),
        ({"prompt": "a", "history": "b"}, "line 1: the history is neither"),
        ({"question": "a", "context": {"title": "b"}}, "line 1: 'context' belongs to the prompt"),
        ({"question": "a", "query": "b"}, "prompts in 'question' or 'query'"),
        ({"prompt": "a", "response": "b", "output": "c"}, "completions in 'response' or 'output'"),
        ({"prompt": "Other?", "messages": [ASK, YES]}, "not among the messages"),
        ({"prompt": "Other?", "chosen": [ASK, YES], "rejected": [ASK, NO]}, "another question"),
        ({"prompt": "a", "completion": float("nan")}, "line 1: the completion is missing"),
        ({"prompt": float("nan"), "completion": "a"}, "line 1: the prompt is empty"),
        ({"messages": [ASK, {"role": "assistant", "content": 4}]}, "line 1: A message's content must be text, not 4"),
        ({"conversations": [SHAREGPT[1], {"from": "function_call", "value": "{}"}]}, "ShareGPT's form"),
    ],
)
def test_what_is_ambiguous_or_missing_is_refused(row, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "a.jsonl", json.dumps(row))


def test_a_column_that_a_reward_may_read_keeps_its_name(tmp_path):
    assert load(tmp_path, "a.csv", "prompt,output\na,b\n") == [{"prompt": "a", "completion": "b", "output": "b"}]
    assert load(tmp_path, "a.csv", "ask,answer\na,b\n", prompt_column="ask") == [{"prompt": "a", "answer": "b"}]


def test_a_column_that_a_template_places_is_not_added_to_the_prompt_too(tmp_path):
    (path := tmp_path / "a.csv").write_text("system,context,question\nx,y,z\n")
    [row] = read_rows(path, Columns(templated=("system", "context", "question")))
    assert row == {"prompt": "z", "system": "x", "context": "y", "question": "z"}


def test_a_system_message_may_be_missing_from_some_rows(tmp_path):
    rows = [
        {"prompt": "Is it?", "completion": "Yes."},
        {"prompt": "Is it?", "completion": "No.", "system": "Be brief."},
    ]
    read = load(tmp_path, "a.json", json.dumps(rows))
    assert [(row["prompt"], row["completion"]) for row in read] == [([ASK], [YES]), ([SYSTEM, ASK], [NO])]


@pytest.mark.parametrize("name", ["b.jsonl", "b.csv"])
def test_a_prompt_is_not_extended_again_when_our_output_is_read(name, tmp_path):
    row = {"instruction": "a", "input": "b", "output": "c", "system": "d", "history": [["e", "f"]], "score": 1.0}
    [read] = load(tmp_path, "a.jsonl", json.dumps(row))
    write_rows(tmp_path / name, [read])
    assert [message["content"] for message in read["prompt"]] == ["d", "e", "f", "a\n\nb"]
    assert next(read_rows(tmp_path / name))["prompt"] == read["prompt"]


def test_one_line_says_which_columns_were_taken_and_which_files_were_not(tmp_path, caplog):
    (tmp_path / "extra.csv").write_text("prompt\na")
    rows = "\n".join([json.dumps({"instruction": "a", "input": "b", "output": "c", "id": 1})] * 3)
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    assert len(load_text_dataset(tmp_path)["train"]) == 3
    skipped, taken = caplog.messages
    assert skipped.endswith(": extra.csv.")
    assert "read 'instruction' and 'input' as the prompt, 'output' as the completion. Kept" in taken


def test_unpaired_preferences_teach_only_the_desirable_but_all_are_scored(tmp_path, caplog):
    rows = load(tmp_path, "a.csv", "prompt,completion,label\na,good,TRUE\na,bad,false\n")
    assert [row["completion"] for row in rows] == ["good"] and "left out 1 whose label is false" in caplog.text
    assert len(loading.load_all_rows(tmp_path / "a.csv", Columns())["train"]) == 2


def test_a_label_that_is_the_answer_marks_nothing_as_undesirable(tmp_path):
    assert len(load(tmp_path, "a.csv", "question,answer,label\na,true,true\nb,false,false\n")) == 2


@pytest.mark.parametrize("name", ["a.csv.gz", "a.TSV.GZ"])
def test_a_gzipped_table(name, tmp_path):
    packed = gzip.compress(b"prompt,completion\na,b\n")
    assert load(tmp_path, name, packed) == [{"prompt": "a", "completion": "b"}]
    with pytest.raises(ValueError, match="cut short"):
        load(tmp_path, name, packed[:-12])


@pytest.mark.parametrize(
    ("name", "text", "cells"),
    [
        ("a.tsv", 'prompt\tcompletion\nList.\t"Ages:\nAnn\t31"\nc\td\n', [("List.", "Ages:\nAnn\t31"), ("c", "d")]),
        ("a.tsv", 'prompt\tcompletion\n"Why\tb\nc\td"\n', [('"Why', "b"), ("c", 'd"')]),
        ("a.csv", "prompt,completion\na,b\nc,d\ninput,output\n", [("a", "b"), ("c", "d"), ("input", "output")]),
        ("a.csv", 'prompt\n"x\n| input | output |\n| a | b |"\nc\n', [("x\n| input | output |\n| a | b |",), ("c",)]),
        ("a.csv", "Prompt\n\nprompt;completion\na;b\n", [("a", "b")]),
    ],
)
def test_a_cell_is_not_taken_for_a_header_or_a_row(name, text, cells, tmp_path):
    assert [tuple(row.values()) for row in load(tmp_path, name, text)] == cells


def test_a_row_that_looks_like_a_header_does_not_hide_the_rows_above_it(tmp_path):
    text = "de,en\na,b\nc,d\ninput,output\ne,f\n"
    with pytest.raises(ValueError, match="If line 1 is the header"):
        load(tmp_path, "a.csv", text)
    assert len(load(tmp_path, "a.csv", text, prompt_column="de", completion_column="en")) == 4


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_our_own_table_reads_back_as_it_was_written(name, tmp_path):
    texts = ["- item", "'- quoted", "=1+1", "'tis", '[{"role": "user"}]', "[a]", '["a"]', "-5", "'-5", "a\r\nb\r"]
    for rows in ([{"prompt": text, "completion": text} for text in texts], [{"prompt": [ASK], "completion": [YES]}]):
        write_rows(tmp_path / name, [{**row, "ok": True, "score": -1.5} for row in rows])
        assert list(read_rows(tmp_path / name)) == [{**row, "ok": "True", "score": "-1.5"} for row in rows]


RESAVES = {
    "b.csv": lambda table, path: table.to_csv(path),
    "b.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "semicolons.csv": lambda table, path: table.iloc[:, ::-1].to_csv(path, sep=";", index=False),
    "b.xlsx": lambda table, path: table.to_excel(path, index=False),
    "b.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "b.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", RESAVES)
def test_our_own_table_reads_back_after_pandas_has_saved_it_again(name, tmp_path):
    rows = [{"prompt": text, "completion": text, "=x": "y"} for text in ("- milk\n- eggs", "'=1", '[{"role": "a"}]')]
    rows.append({"prompt": [ASK], "completion": [YES], "=x": "@y"})
    write_rows(tmp_path / "a.csv", [{**row, "tokens": ["a"]} for row in rows])
    RESAVES[name](pandas.read_csv(tmp_path / "a.csv").drop(columns="tokens"), tmp_path / name)
    assert list(read_rows(tmp_path / name)) == rows


def test_escapes_are_found_under_headings_in_another_style(tmp_path):
    write_rows(tmp_path / "a.csv", [row := {"prompt": [ASK], "completion": "- milk"}])
    table = pandas.read_csv(tmp_path / "a.csv").rename(columns=lambda name: name.replace("_", " ").title())
    table.to_csv(tmp_path / "b.csv", index=False)
    assert list(read_rows(tmp_path / "b.csv")) == [row]


@pytest.mark.parametrize("reply", ["- milk", [YES]])
def test_a_renamed_column_that_is_still_escaped_is_refused(reply, tmp_path):
    write_rows(tmp_path / "a.csv", [{"prompt": "a", "completion": reply}])
    pandas.read_csv(tmp_path / "a.csv").rename(columns={"completion": "response"}).to_csv(tmp_path / "b.csv")
    with pytest.raises(ValueError, match="line 2: if 'response' used to be 'completion'"):
        list(read_rows(tmp_path / "b.csv"))


@pytest.mark.parametrize("scored", [True, False], ids=["score", "filter"])
def test_a_table_of_format_3_opens_or_says_how_to_convert_it(scored, tmp_path):
    header = '\ufeff"prompt","completion","change","note","score"' + ',"tokens","rewards","advantages"' * scored
    row = '"[{""role"": ""user"", ""content"": ""Is it?""}]","\'- b","\'-5","\'\'=c",-1.5'
    (path := tmp_path / "a.csv").write_text(f"{header}\r\n{row}" + ',"[""b""]","[1.0]","[0.0]"' * scored, "utf-8")
    if not scored:  # pandas can write the very same bytes for other text
        with pytest.raises(ValueError, match=r"line 2: .* -m trl_induced_reward\.storage\.tables"):
            list(read_rows(path))
        upgrade(path, path := tmp_path / "b.csv")
    [read] = read_rows(path)
    assert list(read.values())[:6] == [[ASK], "- b", "-5", "'=c", "-1.5", *[["b"]] * scored]


@pytest.mark.parametrize(
    ("quoting", "last", "value", "encoding"),
    [
        (csv.QUOTE_ALL, "score", 0.5, "utf-8-sig"),
        (csv.QUOTE_MINIMAL, "score", 0.5, "utf-8-sig"),
        (csv.QUOTE_NONNUMERIC, "score", 3, "utf-8-sig"),
        (csv.QUOTE_NONNUMERIC, "note", 0.5, "utf-8-sig"),
        (csv.QUOTE_NONNUMERIC, "score", 0.5, "utf-8"),
    ],
)
def test_another_programs_table_keeps_its_text(quoting, last, value, encoding, tmp_path):
    row = {"prompt": "'=A1' is what?", "completion": json.dumps([YES]), last: value}
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, quoting=quoting).writerows([row, row.values()])
    assert list(read_rows(tmp_path / "a.csv")) == [row | {last: str(value)}]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.125, "0%", "13%"),
        (0.07, "0.00%", "7.00%"),
        (1234.5, "#,##0.00", "1,234.50"),
        (7, "000", "007"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 3, 4), "yyyy-mm-dd", "2026-03-04"),
        (datetime.date(2026, 3, 4), "mm-dd-yy", None),
        (5, '"$"#,##0', None),
    ],
)
def test_a_spreadsheets_cell_reads_as_it_is_shown_or_is_refused(value, form, shown, tmp_path, caplog):
    book = Workbook()
    for cells in (["prompt", "completion", "note"], ["a", value, "b"]):
        book.active.append(cells)
    book.active["B2"].number_format = form
    book.save(path := tmp_path / "a.xlsx")
    if shown:
        assert load_text_dataset(path)["train"][0]["completion"] == shown
        return
    with pytest.raises(ValueError, match="row 2: the completion is a date or a number in a format"):
        load_text_dataset(path)
    assert len(load_text_dataset(path, completion_column="note")["train"]) == 1 and "as they are stored" in caplog.text

import csv
import io
import json
import random

import pytest
from datasets import Dataset, DatasetDict, Features, Json, List, Value
from filelock import FileLock, Timeout
from openpyxl import Workbook

from trl_induced_reward import load_text_dataset
from trl_induced_reward.data import loading
from trl_induced_reward.data.writers import write_rows
from trl_induced_reward.pipeline import split_dataset
from trl_induced_reward.pipeline.splits import joined
from trl_induced_reward.storage.files import sole_use

ROWS = [
    {"prompt": "NA", "completion": "007"},
    {"prompt": 'Say "hi", then; go', "completion": "True"},
    {"prompt": "two\nlines", "completion": "null"},
    {"prompt": "café 漢字", "completion": ""},
]


def load(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_text_dataset(tmp_path / name, **options)["train"].to_list()


@pytest.mark.parametrize("seed", range(40))
def test_a_table_as_people_save_it_reads_as_a_clean_one(seed, tmp_path):
    rng, out = random.Random(seed), io.StringIO()
    pieces = ["a", " ", ",", ";", "\t", '"', "\n", "\r", "\r\n", "é", "NA", "|", "=1"]
    rows = ROWS + [{name: "x" + "".join(rng.choices(pieces, k=5)) for name in ROWS[0]} for _ in range(4)]
    padding = [""] * rng.randint(0, 1)
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    ending = rng.choice(["\n", "\r", "\r\n"]) if quoting == csv.QUOTE_ALL else "\r\n"
    writer = csv.writer(out, delimiter=rng.choice(",;\t"), lineterminator=ending, quoting=quoting)
    writer.writerows(rng.choice([[], [["My prompts, by week", ""], []]]))
    writer.writerow(rng.choice([["prompt", "completion"], ["Prompt", "COMPLETION "]]) + padding)
    for row in rows:
        writer.writerows([[*row.values(), *padding], *rng.choice([[], [[]], [["", ""]]])])
    text = rng.choice(["", "\ufeff"]) + out.getvalue()
    assert load(tmp_path, rng.choice(["a.csv", "a.CSV", "a.tsv"]), text) == rows


def test_json_parquet_spreadsheets_and_saved_data_sets(tmp_path):
    lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))
    assert load(tmp_path, "a.jsonl", lines) == load(tmp_path, "b.json", lines) == ROWS
    assert (
        load(tmp_path, "c.json", json.dumps(ROWS, indent=1))
        == load(tmp_path, "d.json", json.dumps({"data": ROWS}))
        == ROWS
    )
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    book = Workbook()
    for cells in [["Title"], [], ["Prompt", "Completion"], *(list(row.values()) for row in ROWS)]:
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.parquet", "saved", "a.xlsx"):
        assert load_text_dataset(tmp_path / name)["train"].to_list() == ROWS


def call(number, **arguments):
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"prompt": [{"role": "user", "content": f"q {number}"}], "completion": [reply]}


@pytest.mark.parametrize(
    "values", [[2, 0.5], [{"a": 1}, {"b": 1}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [[1], [0.5]]], ids=str
)
def test_a_value_does_not_depend_on_the_other_rows(values, tmp_path):
    rows = load(tmp_path, "a.jsonl", "\n".join(json.dumps({"prompt": "a", "x": value}) for value in values))
    assert repr([row["x"] for row in rows]) == repr(values)


def test_values_that_arrow_would_change_arrive_exactly(tmp_path, monkeypatch):
    calls = [{"cups": 2}, {"cups": 0.3, "city": None}, {"city": ["Oslo"], "cups": "2"}, {}, {"id": 10**30}]
    answers = [2, 0.3, "2", {"a": {}}, [1, "b"]]
    rows = [call(i, **x) | {"answer": y} for i, (x, y) in enumerate(zip(calls, answers, strict=True))]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    loaded = load_text_dataset(tmp_path / "a.jsonl")["train"]
    assert json.dumps(list(loaded)) == json.dumps(rows)  # unlike ==, this tells 2 from 2.0 and sees the keys' order

    monkeypatch.setattr(loading, "_BATCH_ROWS", 1)
    loaded.save_to_disk(tmp_path / "saved")
    loaded.to_parquet(tmp_path / "a.parquet")
    write_rows(tmp_path / "a.csv", [{name: row[name] for name in ("prompt", "completion")} for row in rows])
    for name in ("a.jsonl", "saved", "saved", "a.parquet", "a.csv"):  # the second "saved" comes from the cache
        splits = split_dataset(tmp_path / name, unlabeled_fraction=0)
        found = sorted(json.dumps(row["completion"]) for row in joined(splits.pairs, splits.validation))
        assert found == sorted(json.dumps(row["completion"]) for row in rows), name


def test_tool_calls_in_arrow_files_lose_their_padding(tmp_path):
    rows = [call(1, cups=2), call(2, city="Oslo")]
    nested = List({"role": Value("string"), "tool_calls": List(Json())})
    for name, features in [("padded", None), ("nested", Features(prompt=List(Json()), completion=nested))]:
        data = Dataset.from_list(rows, features)
        data.to_parquet(tmp_path / f"{name}.parquet")
        data.save_to_disk(tmp_path / name)
        for source in (name, f"{name}.parquet"):
            assert list(load_text_dataset(tmp_path / source)["train"]) == rows


def test_plain_parallel_and_dialogue_text(tmp_path):
    assert load(tmp_path, "a.txt", "one, two\r\n\r\nNA\r\n") == [{"prompt": "one, two"}, {"prompt": "NA"}]
    (tmp_path / "b.en").write_text("1\n\n2\n")
    assert list(load_text_dataset((tmp_path / "a.txt", tmp_path / "b.en"))["train"]["completion"]) == ["1", "2"]
    (tmp_path / "b.en").write_text("1\n")
    with pytest.raises(ValueError, match="line 3 has text in only one"):
        load_text_dataset((tmp_path / "a.txt", tmp_path / "b.en"))
    pairs = load(tmp_path, "d.txt", "Hi , you . __eou__ It ’ s me ! __eou__ Bye . __eou__\n")
    assert [tuple(row.values()) for row in pairs] == [("Hi, you.", "It’s me!"), ("It’s me!", "Bye.")]


def test_a_carriage_return_inside_a_line_or_a_spreadsheets_cell_is_text(tmp_path):
    assert load(tmp_path, "a.txt", "a\rb\r\nc") == [{"prompt": "a\rb"}, {"prompt": "c"}]
    assert load(tmp_path, "a.txt", "a\rb\r") == [{"prompt": "a"}, {"prompt": "b"}]
    book = Workbook()
    for cells in (["prompt", "completion"], ["a_x000D_\nb", "=1+1"]):  # as Excel and pandas store them
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    assert load_text_dataset(tmp_path / "a.xlsx")["train"][0] == {"prompt": "a\r\nb", "completion": "=1+1"}


def test_a_cell_keeps_its_spaces_and_needs_no_heading(tmp_path):
    assert load(tmp_path, "a.csv", ',"why, how",prompt,,completion\n0,x, a,y,  b\n') == [
        {"why, how": "x", "prompt": " a", "completion": "  b", "column 4": "y"}
    ]


def test_quora_layouts_keep_the_duplicates_and_say_so(tmp_path, caplog):
    glue = 'id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n1\t2\t3\t"Why" so?\t"How\t1\n4\t5\t6\ta\tb\t0\n'
    kaggle = 'id,qid1,qid2,question1,question2,is_duplicate\n1,2,3,"""Why"" so?","""How",1\n4,5,6,,b,0\n'
    [row] = load(tmp_path, "a.tsv", glue)
    assert [row] == load(tmp_path, "a.csv", kaggle) and (row["prompt"], row["completion"]) == ('"Why" so?', '"How')
    assert "left out 1 others" in caplog.text


def test_other_layouts(tmp_path):
    ask, yes, no = (
        {"role": role, "content": text} for role, text in [("user", "q"), ("assistant", "y"), ("assistant", "n")]
    )
    for row, expected in [
        ({"article": "a", "highlights": "b", "id": "1"}, {"prompt": "a", "completion": "b", "id": "1"}),
        ({"document": "a", "summary": "b"}, {"prompt": "a", "completion": "b"}),
        ({"messages": [ask, yes]}, {"prompt": [ask], "completion": [yes]}),
        ({"chosen": [ask, yes], "rejected": [ask, no]}, {"prompt": [ask], "chosen": [yes], "rejected": [no]}),
    ]:
        assert load(tmp_path, "a.jsonl", json.dumps(row)) == [expected]
    swapped = load(
        tmp_path, "a.csv", "prompt,completion\na,b\n", prompt_column="Completion", completion_column="prompt"
    )
    assert swapped == [{"prompt": "b", "completion": "a"}]
    assert load(tmp_path, "a.csv", "Notes\nde;en\na;b\n", prompt_column="DE", completion_column="en") == [
        {"prompt": "a", "completion": "b"}
    ]


def test_a_folder_of_splits_and_a_hub_name(tmp_path, monkeypatch):
    for name, text in {
        "train.csv": "prompt,completion\na,b",
        "dev.jsonl": '{"prompt": "c"}',
        "unlabeled.txt": "d",
        "notes.txt": "e",
    }.items():
        (tmp_path / name).write_text(text)
    splits = load_text_dataset(tmp_path)
    assert {name: split["prompt"][0] for name, split in splits.items()} == {
        "train": "a",
        "validation": "c",
        "unlabeled": "d",
    }

    def hub(path, name):
        labels = {"train": [0, 1], "test": [-1, -1]}
        return DatasetDict(
            {
                k: Dataset.from_dict({"question1": [path, name], "question2": ["x", "y"], "label": v})
                for k, v in labels.items()
            }
        )

    monkeypatch.setattr(loading, "load_dataset", hub)
    assert load_text_dataset("nyu-mll/glue", name="qqp")["train"].to_list() == [
        {"prompt": "qqp", "completion": "y", "label": 1}
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.csv",
            "prompt,completion\na,b\nc, d,e\n",
            r"a\.csv, line 3: 3 cells under a header of 2.*'prompt', 'completion'",
        ),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: .*quotation mark"),
        ("a.csv", "x,y\n1,2\n", "no prompt column.*'x', 'y'"),
        ("a.csv", "prompt,Prompt\n1,2\n", "two columns of the same name"),
        ("a.csv", "prompt,completion\n,b\n", "line 2: the prompt is empty"),
        ("a.csv", "prompt,completion\n", "no rows"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "c"}', "line 2 has no completion"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "\\ud83d"}', "line 2: .*surrogates"),
        ("a.jsonl", '{"prompt": ["a"]}', "line 1: Expected text or a list of chat messages"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("a.jsonl", "[" * 200_000, "nested too deep"),
        ("a.txt", "a" * 5_000_001, "more than 5,000,000 characters"),
        ("a.docx", "", "unknown file type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_place(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, text)


def test_only_text_that_could_run_as_a_formula_is_guarded(tmp_path):
    formulas = ["=1+1", " @x", "-a", "-1+cmd|x", "+A1", "\t=1"]
    harmless = ["fine", "-5", "+0.25", "-1e-3", "-1,5", "-12%", "-", "'tis", '["a"]', '[{"a": 1}]']
    write_rows(tmp_path / "a.csv", [{"=name": text, "completion": text, "score": -1.5} for text in formulas + harmless])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [cells[:-1] for cells in csv.reader(file)] == [
            ["'=name", "completion", "score"],
            *([text, text, "-1.5"] for text in [f"'{formula}" for formula in formulas] + harmless),
        ]


def test_a_table_has_the_columns_of_all_its_rows(tmp_path):
    write_rows(tmp_path / "a.csv", [{"prompt": "a"}, {"prompt": "b", "note": "c"}])
    assert list(load_text_dataset(tmp_path / "a.csv")["train"]["note"]) == ["", "c"]


def test_a_lock_lasts_until_its_outermost_use_ends_and_leaves_no_file(tmp_path):
    with sole_use(tmp_path):
        with sole_use(tmp_path):
            pass
        [path] = tmp_path.iterdir()
        with pytest.raises(Timeout):
            FileLock(path).acquire(blocking=False)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def rows():
        yield ROWS[0]
        raise OSError(28, "No space left on device")

    (tmp_path / "a.jsonl").write_text("good")
    with pytest.raises(OSError, match="No space"):
        write_rows(tmp_path / "a.jsonl", rows())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]

import runpy
import sys
from pathlib import Path

import pytest
from tiny import PAIRS, tiny_model, word_tokenizer

from trl_induced_reward.data.writers import write_rows
from trl_induced_reward.storage.formats import read_record

pytestmark = pytest.mark.slow

STUDIES = Path(__file__).parents[1] / "examples" / "studies"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One folder for all the studies, since they must be able to share their runs."""
    folder = tmp_path_factory.mktemp("studies")
    tiny_model("t5", num_layers=1, num_decoder_layers=1).save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    for split in ("train", "validation", "unlabeled"):
        write_rows(folder / f"{split}.jsonl", PAIRS)
    return folder


@pytest.mark.parametrize("name", sorted({path.stem for path in STUDIES.glob("*.py")} - {"study"}))
def test_each_study_writes_its_numbers_and_its_plot(name, folder, monkeypatch):
    flags = "--model_name_or_path model --dataset_name . --max_steps 2 --teacher_forcing_steps 1 --regression_steps 1"
    flags += " --max_completion_length 3 --probe_size 1" + " --reward_model model" * (name == "gold_exposure")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(STUDIES)
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    runpy.run_path(str(STUDIES / f"{name}.py"))
    assert len(read_record(f"runs/studies/{name}.json")["numbers"]) >= 2
    assert Path(f"runs/studies/{name}.png").read_bytes().startswith(b"\x89PNG")

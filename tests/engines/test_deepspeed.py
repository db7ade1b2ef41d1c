"""ZeRO 2 and 3 in two CPU processes, against one plain process."""

import pytest
from test_distributed import CASES, assert_fits_as_one_does, assert_trains_as_one_does, finish, one_machine, start

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module", params=["zero2", "zero3"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    finish(start(request.param, folder, one_machine(), DS_ACCELERATOR="cpu"))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_resume_evaluate_and_save_as_one_does(case, folder, tmp_path):
    assert_trains_as_one_does(folder, case, tmp_path)


def test_two_processes_fit_and_save_the_reward_that_one_does(folder, tmp_path):
    assert_fits_as_one_does(folder, tmp_path)

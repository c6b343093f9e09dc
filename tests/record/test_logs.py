import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.checkpoint import Checkpoint
from torchrl.envs import Compose
from torchrl.record import CSVLogger, VideoRecorder

from tests.stock import stock_torchrl


def log(logger, *steps, name="return"):
    for step in steps:
        logger.log_scalar(name, step / 3, step=step)


def steps_in(folder, name="return.csv"):
    file = Path(folder, "run/scalars", name)
    return [int(row.split(",")[0]) for row in file.read_text().split()] if file.exists() else []


@pytest.mark.fixes("loggers.csv_rows")
@pytest.mark.parametrize("is_moved", [False, True])
def test_rows_from_after_the_save_move_beside_the_file(is_moved, tmp_path):
    log(CSVLogger("run", folder := tmp_path / "logs"), 90)  # of an earlier run, which the unbroken one keeps
    log(logger := CSVLogger("run", folder), 1)
    Checkpoint(logger=logger).save(tmp_path / "save")
    log(logger, 2), log(logger, 2, name="eval/new")
    folder = shutil.move(folder, tmp_path / "moved") if is_moved else folder
    Checkpoint(logger=(logger := CSVLogger("run", folder))).load(tmp_path / "save")
    log(logger, 2, 3)
    assert steps_in(folder) == [90, 1, 2, 3] and not Path(folder, "run/scalars/eval/new.csv").exists()
    assert steps_in(folder, "return.csv.after-save") == steps_in(folder, "eval/new.csv.after-save") == [2]


def test_a_table_of_the_users_stays(tmp_path):
    log(logger := CSVLogger("run", tmp_path), 1)
    (before := tmp_path / "run/scalars/before.csv").write_text("epoch,score\n")
    Checkpoint(logger=logger).save(tmp_path / "save")
    before.write_text("epoch,score\n1,2\n")
    (after := before.with_name("after.csv")).write_text("1,2,3\n")
    log(logger, 2)
    Checkpoint(logger=logger).load(tmp_path / "save")
    assert (before.read_text(), after.read_text(), steps_in(tmp_path)) == ("epoch,score\n1,2\n", "1,2,3\n", [1])


def test_a_save_that_stock_wrote(tmp_path):
    with stock_torchrl():
        log(logger := CSVLogger("run", tmp_path), 1)
        Checkpoint(logger=logger).save(tmp_path / "save")
    log(logger, 2)
    Checkpoint(logger=logger).load(tmp_path / "save")
    assert steps_in(tmp_path) == [1]


def test_a_failed_load_and_another_runs_folder_keep_their_rows(tmp_path):
    log(logger := CSVLogger("run", tmp_path), 1)
    Checkpoint(logger=logger, net=torch.nn.Linear(1, 1)).save(tmp_path / "save")
    log(logger, 2)
    with pytest.raises(RuntimeError, match="net"):
        Checkpoint(logger=logger, net=torch.nn.Linear(2, 2)).load(tmp_path / "save")
    log(other := CSVLogger("run", tmp_path / "other"), 7)
    Checkpoint(logger=other).load(tmp_path / "save")
    assert steps_in(tmp_path) == [1, 2] and steps_in(tmp_path / "other") == [7]


@given(st.lists(st.sampled_from(["log", "log", "save", 0, 1, 2]), max_size=14))
def test_any_order_of_rows_saves_and_loads(actions):
    with tempfile.TemporaryDirectory() as folder:
        logger, rows, saves, written = CSVLogger("run", folder), [], [], set()
        for step, action in enumerate(actions):
            if action == "log":
                log(logger, step), written.add(step)
                rows = [*rows, step]
            elif action == "save":
                saves.append((logger.state_dict(), rows))
            elif saves:
                state, rows = saves[action % len(saves)]
                logger.load_state_dict(state)
            assert steps_in(folder) == rows
            assert {*rows, *steps_in(folder, "return.csv.after-save")} == written


@pytest.mark.fixes("loggers.video_numbers")
def test_videos_go_on_with_the_next_number(tmp_path):
    def film(transforms):
        transforms[0]._apply_transform(torch.zeros(4, 4, 3))
        transforms.dump()

    first, resumed, other = (Compose(VideoRecorder(CSVLogger("run", tmp_path), tag)) for tag in ("a", "a", "b"))
    film(first), film(first)
    Checkpoint(transforms=first).save(tmp_path / "save")
    for transforms in (resumed, other):
        Checkpoint(transforms=transforms).load(tmp_path / "save")
        film(transforms)
    assert sorted(file.stem for file in tmp_path.glob("run/videos/*")) == ["a_0", "a_1", "a_2", "b_0"]

"""torchrl's data sets, on small files that are made here. Each stands in for a download."""

import gzip
import io
import socket
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import datasets
from torchrl.data.datasets import d4rl, openx, roboset, vd4rl

from tests.stock import stock_torchrl

h5py = pytest.importorskip("h5py")
minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore")
NAME = "local/swing-v0"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    def refuse(*_):
        raise AssertionError("a test of data sets tried to use the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))  # torchrl sets it for good


def ramp(length, start=1):
    return np.arange(start, start + length, dtype=np.float32)


def flat(rows, *key):
    return rows[key].flatten().tolist()


def write_minari(lengths, nested=False):
    def episode(number, length):
        seen = np.stack([ramp(length + 1, 10 * number + 1)] * 3, -1)
        missions = [f"go {step}" for step in range(length + 1)]
        return minari.data_collector.EpisodeBuffer(
            id=number,
            observations={"joints": seen, "goal": seen[:, :2], "mission": missions} if nested else seen,
            actions=ramp(length)[:, None],
            rewards=list(ramp(length, 5)),
            terminations=[False] * length,
            truncations=[False] * (length - 1) + [True],
            infos={"height": ramp(length + 1)} if nested else {},
        )

    box = spaces.Box(-99, 99, (3,))
    mission = spaces.Text(9, charset="go 0123456789")
    seen = spaces.Dict(joints=box, goal=spaces.Box(-99, 99, (2,)), mission=mission)
    given = {"observation_space": seen, "action_space": spaces.Box(-9, 9, (1,))}
    episodes = [episode(*pair) for pair in enumerate(lengths)]
    minari.create_dataset_from_buffers(NAME, episodes, **(given if nested else {"env": gymnasium.make("Pendulum-v1")}))


def read_minari(root, convert=True, **options):
    return datasets.MinariExperienceReplay(
        NAME, 2, root=root, download=False, load_from_local_minari=convert, **options
    )


@pytest.mark.fixes("datasets.minari", raises=(AssertionError, TypeError))
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("lengths", [(3,), (3, 3), (2, 3)], ids=str)
def test_minari_holds_its_values_also_on_disk(lengths, nested, tmp_path):
    write_minari(lengths, nested)
    steps = [(number, step) for number, length in enumerate(lengths) for step in range(length)]
    key = ("observation", "joints") if nested else ("observation",)
    for rows in (read_minari(tmp_path)[:], read_minari(tmp_path, convert=False)[:]):
        assert flat(rows, "next", "reward") == [step + 5 for _, step in steps]
        assert flat(rows, "action") == [step + 1 for _, step in steps]
        assert flat(rows, "episode") == [number for number, _ in steps]
        assert flat(rows, "next", "done") == [step == lengths[number] - 1 for number, step in steps]
        assert rows[key][:, 0].tolist() == [10 * number + step + 1 for number, step in steps]
        assert torch.equal(rows["next", key], rows[key] + 1)
        if nested:
            assert flat(rows, "next", "info", "height") == [step + 2 for _, step in steps]
            assert list(rows["observation", "mission"]) == [f"go {step}".encode() for _, step in steps]


@pytest.mark.fixes("datasets.minari")
def test_minari_splits_its_episodes(tmp_path):
    write_minari((2, 3))
    assert read_minari(tmp_path, split_trajs=True)[:]["next", "reward"][..., 0].tolist() == [[5, 6, 0], [5, 6, 7]]


@pytest.mark.parametrize("split", [False, True])
def test_the_zeros_that_stock_has_written_are_refused_and_can_be_replaced(split, tmp_path):
    write_minari((2, 3))
    with stock_torchrl():
        read_minari(tmp_path)
    with pytest.raises(RuntimeError, match="only zeros"):
        read_minari(tmp_path, convert=False, split_trajs=split)
    read_minari(tmp_path, split_trajs=split)
    assert read_minari(tmp_path, convert=False, split_trajs=split)[:]["action"].sum() == 9


def test_d4rl(tmp_path, monkeypatch):
    with h5py.File(file := tmp_path / "file.hdf5", "w") as out:
        out.update(observations=np.stack([ramp(6)] * 2, -1), actions=ramp(6, 11)[:, None], rewards=ramp(6, 21))
        out.update(terminals=np.arange(6) == 1, timeouts=np.arange(6) == 3)
    monkeypatch.setattr(d4rl, "_download_dataset_from_url", lambda *_: file)
    rows = datasets.D4RLExperienceReplay("hopper-medium-v2", 2, root=tmp_path, direct_download=True)[:]
    assert rows["observation"][:, 0].tolist() == [1, 2, 3, 4, 5]
    assert rows["next", "observation"][:, 0].tolist() == [2, 0, 4, 0, 6]  # the file has none after an episode's end
    assert flat(rows, "action") == [11, 12, 13, 14, 15] and flat(rows, "next", "reward") == [21, 22, 23, 24, 25]
    assert flat(rows, "next", "done") == [0, 1, 0, 1, 0] and flat(rows, "next", "terminated") == [0, 1, 0, 0, 0]


def read_roboset(folder, monkeypatch, **options):
    with h5py.File(file := folder / "file.h5", "w") as out:
        for number, length in enumerate((2, 3)):
            trial = out.create_group(f"Trial{number}")
            trial.update(observations=ramp(length)[:, None], actions=ramp(length)[:, None], rewards=ramp(length, 5))
            trial.update(done=np.arange(length) == length - 1)
    monkeypatch.setattr(roboset, "_has_hf_hub", True)
    kind = datasets.RobosetExperienceReplay
    monkeypatch.setattr(kind, "_download_from_huggingface", lambda *_: [file])
    return kind(kind.available_datasets[0], 2, root=folder, **options)[:]


def read_vd4rl(folder, monkeypatch, **options):
    for length in (2, 3):
        steps = np.arange(length)
        entries = {"image": np.ones((length, 4, 4, 3), np.uint8), "action": ramp(length)[:, None]}
        flags = {"is_first": steps == 0, "is_last": steps == length - 1, "is_terminal": steps < 0}
        np.savez(folder / f"{length}.npz", reward=ramp(length, 5), **entries, **flags)
    kind, name = datasets.VD4RLExperienceReplay, "main/walker_walk/random/64px"
    monkeypatch.setattr(vd4rl, "_has_hf_hub", True)
    monkeypatch.setattr(kind, "_parse_datasets", classmethod(lambda _: {Path(name): [Path("2.npz"), Path("3.npz")]}))
    monkeypatch.setattr(kind, "_hf_hub_download", classmethod(lambda _, __, file, tmpdir: str(folder / file)))
    monkeypatch.setattr(kind, "available_datasets", [name])
    return kind(name, 2, root=folder, **options)[:]


@pytest.mark.parametrize("read", [read_roboset, read_vd4rl])
def test_roboset_and_vd4rl(read, tmp_path, monkeypatch):
    rows = read(tmp_path, monkeypatch)
    assert flat(rows, "action") == [1, 2, 1, 2, 3] and flat(rows, "next", "reward") == [5, 6, 5, 6, 7]
    assert flat(rows, "next", "done") == [0, 1, 0, 0, 1]
    following = rows["next", "observation" if read is read_roboset else "pixels"]
    assert following.flatten(1).any(1).tolist() == [1, 0, 1, 1, 0]


@pytest.mark.fixes("datasets.splits")
@pytest.mark.parametrize("read", [read_roboset, read_vd4rl])
def test_roboset_and_vd4rl_split_from_the_first_run_on(read, tmp_path, monkeypatch):
    for _ in range(2):
        assert read(tmp_path, monkeypatch, split_trajs=True)["next", "reward"][..., 0].tolist() == [
            [5, 6, 0],
            [5, 6, 7],
        ]


def test_gen_dgrl(tmp_path, monkeypatch):
    def download(_, folder, skip_downloaded_files, link):
        with tarfile.open(Path(folder) / link[1], "w:xz" if link[1].endswith("xz") else "w") as archive:
            for length in (2, 3):
                seen = np.stack([ramp(length + 1)] * 2, -1)
                episode = {"observations": seen, "actions": ramp(length), "rewards": ramp(length, 5)}
                np.save(file := tmp_path / f"{length}.npy", {**episode, "dones": np.arange(length) == length - 1})
                archive.add(file, file.name)

    kind = datasets.GenDGRLExperienceReplay
    monkeypatch.setattr(kind, "_download_category_file", classmethod(download))
    monkeypatch.setattr(kind, "_get_category_len", classmethod(lambda *_: 5))
    rows = kind("bigfish-1M_E", 2, root=tmp_path)[:]
    assert rows["observation"][:, 0].tolist() == [1, 2, 1, 2, 3] == flat(rows, "action")
    assert rows["next", "observation"][:, 0].tolist() == [2, 3, 2, 3, 4]
    assert flat(rows, "next", "reward") == [5, 6, 5, 6, 7] and flat(rows, "next", "done") == [0, 1, 0, 0, 1]


def test_open_x(tmp_path, monkeypatch):
    def episode(length):
        flags = [{"is_first": at == 0, "is_last": at == length - 1, "is_terminal": False} for at in range(length)]
        values = [{"observation": {"state": [at + 1.0]}, "action": [at + 1.0], "reward": at + 5.0} for at in range(9)]
        return {"data.pickle": {"steps": [{**one, **other} for one, other in zip(flags, values, strict=False)]}}

    monkeypatch.setattr(openx, "_has_datasets", True)
    monkeypatch.setitem(
        sys.modules, "datasets", SimpleNamespace(load_dataset=lambda *_, **__: [episode(2), episode(3)])
    )
    rows = datasets.OpenXExperienceReplay("cmu_stretch", 2, root=tmp_path, download=True)[:]
    assert flat(rows, "observation", "state") == [1, 2, 1, 2, 3] == flat(rows, "action")
    assert flat(rows, "next", "observation", "state") == [2, 0, 2, 3, 0]
    assert flat(rows, "next", "reward") == [5, 6, 5, 6, 7] and flat(rows, "next", "done") == [0, 1, 0, 0, 1]


def read_atari(folder):
    kind = datasets.AtariDQNExperienceReplay
    for run in range(2):
        values = ramp(3, 3 * run + 1)
        columns = {"observation": np.stack([values] * 2, -1).astype(np.uint8), "action": values.astype(np.int32)}
        columns |= {"reward": values, "terminal": np.array([0, 0, 1], np.uint8)}
        for name, column in columns.items():
            np.save(raw := io.BytesIO(), column)
            (folder / f"$store$_{name}_ckpt.{run}.gz").write_bytes(gzip.compress(raw.getvalue()))
        kind._preproc_run(folder / "Pong" / "1" / str(run), kind._list_runs(folder), run)
    return kind("Pong/1", 4, root=folder, download=False)


def test_atari(tmp_path):
    rows = read_atari(tmp_path)[:]
    assert rows["observation"][:, 0].tolist() == [1, 2, 3, 4, 5, 6] == flat(rows, "next", "reward")
    assert rows["next", "observation"][:, 0].tolist() == [2, 3, 0, 5, 6, 0]


@pytest.mark.fixes("datasets.atari_order")
def test_atari_gives_rows_in_the_order_of_their_indices(tmp_path):
    assert flat(read_atari(tmp_path)[torch.tensor([4, 0, 5, 1])], "action") == [5, 1, 6, 2]

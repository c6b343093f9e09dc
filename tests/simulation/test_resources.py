"""What an env drops ends when it does on stock, although the set-up knows of it."""

import mmap
import types
import weakref

import h5py
import numpy as np
import pytest

from tests.simulation.toys import nothing, outcome, seen, setting, toy
from tests.stock import stock_torchrl


def one_simulator(_):
    class Simulator:
        running = []

        def __init__(self):
            assert not self.running
            self.running.append(True)

        def __del__(self):
            self.running.clear()

    class Client:
        def __init__(self):
            self.simulator = Simulator()

    def restart(env):
        env.client = None
        env.client = Client()

    return restart, restart, nothing


def hdf5_file(path):
    def reopen(env):
        env.file = None
        env.file = h5py.File(path, "w")

    return reopen, reopen, nothing


def mapped_file(path):
    path.write_bytes(bytes(800))

    def open_map(env):
        with path.open("rb") as file:
            env.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        env.prices = np.frombuffer(env.map)[1:]

    def reopen(env):
        del env.prices
        env.map.close()
        open_map(env)

    return open_map, reopen, nothing


def log(path):
    def start(env):
        env.log = path.open("w")
        env.log.write("header")

    return start, setting(log=lambda _: path.open("a")), lambda _: path.stat().st_size


def weak_registry(_):
    class Monster:
        pass

    def spawn(env):
        env.monsters = [Monster() for _ in range(3)]
        vars(env).setdefault("alive", weakref.WeakSet()).update(env.monsters)

    return spawn, spawn, lambda env: len(env.alive) * (env.t > 0)


@pytest.mark.parametrize("functions", [one_simulator, hdf5_file, mapped_file, log, weak_registry])
def test_a_run_is_stocks(functions, tmp_path):
    def run(name):
        env = toy(*functions(tmp_path / name), seed=0)
        return [env.reset()["observation"].item(), *seen(env, 12)]

    ours = run("ours")
    with stock_torchrl():
        assert ours == run("stocks")


def test_a_log_that_has_been_dropped_is_no_obstacle(tmp_path):
    def reopen(env):
        env.writer.log = (tmp_path / "log").open("a")

    def build(env):
        env.writer = types.SimpleNamespace()
        reopen(env)

    assert outcome(lambda: toy(build, reopen, lambda env: env.pick(9)), of_target=13) == "exact"


def test_a_weak_dict_that_has_changed_is_named():
    build = setting(held=lambda _: weakref.WeakValueDictionary())
    begin = setting(cells=lambda env: env.held.setdefault(env.pick(999), np.zeros(2)))
    assert outcome(lambda: toy(build, begin)).startswith("Toy.held.data")

"""A record holds only data: whatever its bytes are, it loads or raises ValueError, quickly and in little memory."""

import contextlib
import copy
import json
import os
import pickle
import random
import time
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.envs.dm_control.helpers import play
from tests.envs.dm_control.test_progress_and_configuration import Plain, make
from tests.simulation.test_shapes import EXACT
from tests.simulation.toys import toy
from torchrl_devicefix.state import codec, envelope

RELEASED = Path(__file__).parent.parent / "released"
ODD = [None, -1, 0, 1 << 40, 1 << 70, 0.5, "", "O", "seed", b"", [], [0], [1 << 40], (), {}, ("value",), [[0]]]
pytestmark = pytest.mark.filterwarnings("ignore")


def sealed(data, version=envelope.VERSION):
    return {"version": version, "data": data + zlib.crc32(data).to_bytes(4, "little")}


def mutated_bytes(data, stream):
    data = bytearray(data)
    for _ in range(stream.randint(1, 3)):
        at, other = stream.randrange(len(data)), stream.randrange(len(data))
        data[at : at + stream.choice([0, 1, 1, 9])] = stream.choice(
            [stream.randbytes(1), b"\xff" * 4, data[other : other + 9]]
        )
    return bytes(data)


def mutated_tree(tree, stream):
    if not isinstance(tree, dict | list | tuple) or not tree or stream.random() < 0.1:
        return stream.choice(ODD)
    items = dict(tree) if isinstance(tree, dict) else list(tree)
    key = stream.choice(list(items) if isinstance(items, dict) else range(len(items)))
    if stream.random() < 0.05:
        del items[key]
    else:
        items[key] = mutated_tree(items[key], stream)
    return items if isinstance(tree, dict | list) else tuple(items)


@contextlib.contextmanager
def within_limits():
    """CPU time, which a busy machine does not stretch."""
    tracemalloc.start()
    start = time.process_time()
    try:
        with contextlib.suppress(ValueError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 100 << 20 and time.process_time() - start < 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "file", ["0.2.0/simulation_of_drawn_goal.pt", "0.2.0/simulation_suite.pt", "0.2.0/env_wrappers.pt"]
)
def test_mutated_records_of_version_2(file):
    state, stream = torch.load(RELEASED / file), random.Random(0)
    owner, data = ("collector", state["devicefix"]["data"]) if "devicefix" in state else ("simulation", state["data"])
    record = codec.loads(data[:-4])
    for _ in range(25):
        for mutant in mutated_bytes(data[:-4], stream), codec.dumps(mutated_tree(record, stream)):
            with within_limits():
                envelope.unseal(sealed(mutant, 2), owner)


@pytest.mark.parametrize("file", ["simulation_python.pt", "simulation_composer.pt", "collector_trajectories.pt"])
def test_mutated_records_of_version_1(file):
    state, stream = torch.load(RELEASED / "0.1.0" / file), random.Random(0)
    owner, entry = ("collector", state["devicefix"]) if "devicefix" in state else ("simulation", state)
    data = zlib.decompress(entry["data"].numpy().tobytes())
    for round in range(30):
        by_tree = owner == "simulation" and round % 2
        mutant = (
            json.dumps(mutated_tree(json.loads(data), stream), default=repr).encode()
            if by_tree
            else mutated_bytes(data, stream)
        )
        with within_limits():
            envelope.unseal({"version": 1, "data": zlib.compress(mutant, 1)}, owner)


@pytest.mark.parametrize("name", ["a view of a new tensor", "a view of a new array", "methods", "streams", "dates"])
def test_a_mutated_progress_loads_or_leaves_the_env_as_it_was(name):
    play(env := toy(*EXACT[name], seed=0), 2)
    record, stream = envelope.unseal(state := env.get_simulation_state(), "simulation"), random.Random(0)
    for round in range(60):
        part = {"progress": mutated_tree(record["progress"], stream)}
        mutant = codec.dumps(record | part if round % 3 else mutated_tree(record, stream))
        with within_limits():
            try:
                env.set_simulation_state(sealed(mutant))
            except ValueError:
                assert env.get_simulation_state() == state
                raise
        env.set_simulation_state(state)
        state = env.get_simulation_state()


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(os.getcwd),
        pickle.dumps([(shared := [1]), shared]),  # a memo lets a few bytes stand for billions of items
        b"\x80\x04]r\xff\xff\xff\x7f.",
        b"\x80\x04\x96\xff\xff\xff\xff\xff\x00\x00\x00.",
        b"\x80\x04})" + b"\x85" * 500_000 + b"Ns.",
    ],
    ids=["code", "memo", "vast memo", "vast bytearray", "deep key"],
)
def test_opcodes_that_the_writer_does_not_emit(data):
    with pytest.raises(ValueError, match=r"only data|bytearray8|nested more than"):
        codec.loads(data)


def edited(env, edit):
    record = copy.deepcopy(envelope.unseal(env.get_simulation_state(), "simulation"))
    edit(record)
    return envelope.seal(record)


def with_attribute(name, entry):
    def edit(record):
        entries, changes = record["progress"]["entries"], record["progress"]["changes"]
        entries.append(entry)
        changes.append(("core", changes[0][1], ("members", (2, 0), [name, [len(entries) - 1]])))

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (with_attribute("x", ("stream", ({"bit_generator": "seed"}, "cpu"), [])), "none of NumPy's bit generators"),
        (with_attribute("step", ("class", ("builtins", "dict"), [])), "replace a method"),
        (with_attribute("x", ("object", (("subprocess", "Popen"), 0, None, None), [])), "no plain Python class"),
        (with_attribute("x", ("name", ("os", "system"), [])), "not defined here"),
        (with_attribute("x", ("class", ("builtins", "type"), [])), "no plain Python class"),
        (with_attribute("x", ("method", "__reduce__", [[0]])), "damaged"),
        (with_attribute("x", ("array", (bytes(8), np.dtype(object), (1,), (8,)), [])), "addresses"),
    ],
)
def test_a_record_chooses_no_code(edit, message):
    play(env := toy(seed=0), 2)
    before = np.random.get_state()[1].tolist()
    with pytest.raises(ValueError, match=message):
        env.set_simulation_state(edited(env, edit))
    assert np.random.get_state()[1].tolist() == before and "step" not in vars(env.unwrapped)


def test_a_state_dict_within_a_record_shadows_no_method():
    with pytest.raises(ValueError, match="damaged"):
        codec.rebuild("OrderedDict", [], {"items": 1})


def test_mujocos_data_does_not_inflate_past_the_limit(monkeypatch):
    play(env := make(Plain(), '<flag sleep="enable"/>'), 1, env.reset())
    state = edited(
        env, lambda record: record["engines"]["core._physics"]["whole"].update(rest=zlib.compress(bytes(9 << 20)))
    )
    monkeypatch.setattr(codec, "SIZE_LIMIT", 8 << 20)
    with pytest.raises(ValueError, match="past the limit of 8 MiB"):
        env.set_simulation_state(state)

"""Whose the global random stream is: after a load, and beside another thread."""

import threading
import time

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tests.collectors.builders import Drift, collector_of, counted, gaussian_policy
from tests.trainers.recorder.toys import recorder
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.state.streams import process_state_kept


def noise_collector():
    return collector_of(Drift(), TensorDictModule(lambda: torch.rand(1), [], ["action"]), frames_per_batch=1)


def first_noise(collector):
    return next(iter(collector))["action"].item()


@pytest.fixture
def run():
    """A collector that has loaded a state, that state, and the noise with which the saved run went on."""
    torch.manual_seed(5)
    first = noise_collector()
    first_noise(first)
    state, streams, noise = first.state_dict(), GlobalRNGState().state_dict(), first_noise(first)
    torch.manual_seed(5)
    torch.rand(1000)
    loaded = noise_collector()
    before = torch.get_rng_state()
    loaded.load_state_dict(state)
    assert torch.equal(torch.get_rng_state(), before), "the load has set the stream"
    return loaded, streams, noise


@pytest.mark.parametrize("draws", [0, 100_000])
def test_the_stream_is_set_when_collecting_starts(run, draws):
    loaded, _, noise = run
    torch.rand(draws)
    assert first_noise(loaded) == noise


@pytest.mark.parametrize("draws", [0, 50])
@pytest.mark.parametrize("choice", ["another seed", "the same seed", "set_rng_state", "GlobalRNGState"])
def test_a_script_that_sets_the_stream_after_the_load_keeps_it(run, choice, draws):
    loaded, streams, _ = run
    {
        "another seed": lambda: torch.manual_seed(6),
        "the same seed": lambda: torch.manual_seed(5),
        "set_rng_state": lambda: torch.set_rng_state(streams["torch_cpu"]),
        "GlobalRNGState": lambda: GlobalRNGState().load_state_dict(streams),
    }[choice]()
    torch.rand(draws)
    expected = torch.rand(1, generator=torch.Generator().set_state(torch.get_rng_state())).item()
    assert first_noise(loaded) == expected


def test_a_save_before_collecting_starts_holds_the_loaded_stream(run):
    loaded, _, noise = run
    again = noise_collector()
    again.load_state_dict(loaded.state_dict())
    assert first_noise(again) == noise


def test_an_evaluation_does_not_make_a_running_collector_repeat_its_noise():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000))
    noise = TensorDictModule(lambda: torch.rand(1, dtype=torch.float64).float(), [], ["action"])
    collector = Collector(Drift(), noise, frames_per_batch=5, replay_buffer=buffer)
    hook = recorder(counted(), gaussian_policy(), record_frames=100)
    collector.start()
    try:
        hook(None)
        wanted = 2 * len(buffer) + 20
        while len(buffer) < wanted:
            time.sleep(0.01)
    finally:
        collector.async_shutdown()
    actions = buffer[:]["action"].flatten()
    assert len(actions) - len(actions.unique()) <= 2


def test_a_thread_that_cannot_draw_does_not_keep_a_stream_from_being_put_back():
    stop = threading.Event()
    with count_transfers():  # which puts a frame of the plugin on its stack
        (thread := threading.Thread(target=stop.wait)).start()
    before = torch.get_rng_state()
    with process_state_kept():
        torch.rand(1)
    stop.set()
    thread.join()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("seeds_again", [False, True])
def test_numpys_stream_goes_on_too_unless_the_script_has_used_it(seeds_again):
    state, expected = noise_collector().state_dict(), np.random.rand()
    (loaded := noise_collector()).load_state_dict(state)
    if seeds_again:
        np.random.seed(3)
    first_noise(loaded)
    assert np.random.rand() == (np.random.RandomState(3).rand() if seeds_again else expected)

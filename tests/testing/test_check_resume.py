import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchrl.checkpoint import GlobalRNGState
from torchrl.envs import Transform

from tests.collectors.builders import collector_of, counted, gaussian_policy
from tests.trainers.builders import replay_buffer
from torchrl_devicefix.testing import ContractError, check_resume


class Hook:
    def __init__(self, *saved):
        self.saved, self.counter, self.history, self.stream = saved, 0, [], np.random.default_rng(0)

    def __call__(self):
        self.counter += 1
        self.history.append(float(self.stream.random()))

    def state_dict(self):
        state = {"counter": self.counter, "history": self.history, "stream": self.stream.bit_generator.state}
        return {name: state[name] for name in self.saved}

    def load_state_dict(self, state):
        self.stream.bit_generator.state = state.pop("stream", self.stream.bit_generator.state)
        vars(self).update(state)


def run_with(hook, env=counted):
    return {"collector": collector_of(env(), gaussian_policy()), "buffer": replay_buffer(), "hook": hook}


def advance(run):
    run["buffer"].extend(run["collector"].next())
    run["hook"]()
    return run["buffer"].sample()


def test_a_run_that_saves_everything_passes_and_leaves_the_streams_alone():
    before = torch.get_rng_state()
    check_resume(lambda: run_with(Hook("counter", "history", "stream")), advance)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (("history", "stream"), r"^hook.counter was not saved: it was 1, and is 0 after the load"),
        (("counter", "stream"), r"^len\(hook.history\) was not saved"),
        (("counter", "history"), r"^hook.stream was not saved\."),
    ],
)
def test_the_attribute_that_was_left_out_is_named(saved, message):
    with pytest.raises(ContractError, match=message):
        check_resume(lambda: run_with(Hook(*saved)), advance)


def test_a_transform_of_the_users_inside_the_collector_is_found():
    class Ticks(Transform):
        ticks = 0

        def _call(self, data):
            self.ticks += 1
            return data

    with pytest.raises(ContractError, match=r"^collector\.env\..*ticks was not saved"):
        check_resume(lambda: run_with(lambda: None, lambda: counted().append_transform(Ticks())), advance)


def test_a_forgotten_global_stream_is_suspected():
    with pytest.raises(ContractError, match=r"the result of advance differs.*GlobalRNGState"):
        check_resume(lambda: {"steps": [0]}, lambda run: random.random())
    check_resume(lambda: {"rng": GlobalRNGState()}, lambda run: random.random())


def test_an_attribute_can_be_ignored():
    def build():
        return SimpleNamespace(steps=[0], timer=SimpleNamespace(started=time.perf_counter()))

    with pytest.raises(ContractError, match=r"timer\.started was not saved"):
        check_resume(build, lambda run: None)
    check_resume(build, lambda run: None, ignore=["timer"])


@pytest.mark.parametrize("built", [None, torch.nn.Linear(1, 1), {"hook": print}])
def test_a_build_with_nothing_to_save_is_refused(built):
    with pytest.raises(TypeError, match=r"components by name|nothing can be saved"):
        check_resume(lambda: built, lambda run: None)

"""Generated transforms and policies give the same data and draw the same numbers with the fast paths as on stock."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Unbounded

from tests.collectors.builders import assert_same
from tests.envs.dm_control.helpers import cartpole
from tests.stock import stock_torchrl
from torchrl_devicefix.devices.step_mover import StepMover


class Writes(envs.Transform):
    """Writes a key at reset, and then at every step, at some or at none."""

    def __init__(self, key, every):
        super().__init__()
        self.key, self.every, self.count = key, every, 0

    def _reset(self, tensordict, fresh):
        return fresh.set(self.key, torch.rand(2))

    def _call(self, data):
        self.count += 1
        return data.set(self.key, torch.rand(2)) if self.every and self.count % self.every == 0 else data

    def transform_observation_spec(self, spec):
        spec[self.key] = Unbounded(2)
        return spec


class Edits(envs.Transform):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def _step(self, tensordict, outputs):
        self.edit(tensordict, outputs)
        return outputs


TRANSFORMS = {
    "reset only": lambda: Writes("goal", 0),
    "every step": lambda: Writes("noise", 1),
    "some steps": lambda: Writes("hint", 2),
    "nested": lambda: Writes(("group", "goal"), 1),
    "drops a key": lambda: Edits(lambda _, outputs: outputs.pop("velocity", None)),
    "undeclared key": lambda: Edits(lambda _, outputs: outputs.set("extra", torch.ones(1))),
    "in place": lambda: Edits(lambda _, outputs: outputs["position"].mul_(2)),
    "edits its input": lambda: Edits(lambda inputs, _: inputs["position"].add_(1)),
    "ends episodes": lambda: Edits(lambda _, outputs: outputs["done"].logical_or_(torch.rand(1) < 0.3)),
    "flat reward": lambda: Edits(lambda _, outputs: outputs.set("reward", outputs["reward"].sum())),
    "count": lambda: envs.StepCounter(3),
    "sum": envs.RewardSum,
    "tracker": envs.InitTracker,
    "stack": lambda: envs.CatFrames(3, dim=-1, in_keys=["position"]),
    "exclude": lambda: envs.ExcludeTransform("velocity"),
    "primer": lambda: envs.TensorDictPrimer(memory=Unbounded(1)),
}


def _forgets(data, history):
    if history:
        history[-1]["action"] = history[-1]["action"] * 0


HABITS = {
    "scales its input": lambda data, _: data["position"].div_(2),
    "rebinds its input": lambda data, _: data.set("position", data["position"] + 1),
    "edits what it kept": _forgets,
    "edits kept outputs": lambda _, history: history and history[-1].get("next", {}).update({"seen": torch.ones(1)}),
    "reads what it kept": lambda data, history: data.set("had_next", torch.tensor(any("next" in h for h in history))),
    "adds a group": lambda data, _: data.set("own", TensorDict(value=torch.rand(1))),
    "writes ahead": lambda data, _: data.set(("next", "memory"), torch.rand(1)),
}
LOOPS = {
    "until done": lambda env, policy: [env.rollout(7, policy)],
    "nonstop": lambda env, policy: [env.rollout(7, policy, break_when_any_done=False)],
    "lazy": lambda env, policy: env.rollout(4, policy, return_contiguous=False).unbind(0),
    "collector": lambda env, policy: [b.clone() for b in Collector(env, policy, frames_per_batch=4, total_frames=8)],
}


def policy_with(habits, returns_a_copy):
    history = []

    def policy(td):
        for habit in habits:
            HABITS[habit](td, history)
        history.append(td)
        return (td.copy() if returns_a_copy else td).set("action", torch.rand(1, dtype=torch.float64))

    return policy


def outcome(transforms, policy, loop):
    torch.manual_seed(0)
    env = cartpole()
    try:
        for name in transforms:
            env = env.append_transform(TRANSFORMS[name]())
        return LOOPS[loop](env, policy and policy_with(*policy)), torch.rand(1)
    except (KeyError, RuntimeError, ValueError, TypeError) as error:
        return error


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=50, report_multiple_bugs=False)
@given(
    transforms=st.lists(st.sampled_from(sorted(TRANSFORMS)), max_size=3, unique=True),
    policy=st.none() | st.tuples(st.lists(st.sampled_from(sorted(HABITS)), max_size=2, unique=True), st.booleans()),
    loop=st.sampled_from(sorted(LOOPS)),
)
def test_any_program_that_runs_on_stock(transforms, policy, loop):
    with stock_torchrl():
        expected = outcome(transforms, policy, loop)
    assume(not isinstance(expected, Exception))
    if isinstance(got := outcome(transforms, policy, loop), Exception):
        raise got
    assert_same(got[0], expected[0])
    assert got[1] == expected[1]


@given(shape=st.lists(st.integers(1, 3), max_size=4), data=st.data())
def test_packed_copies_have_the_layout_that_to_gives(accelerator, shape, data):
    image = torch.rand(shape).permute(data.draw(st.permutations(range(len(shape)))))
    step = TensorDict(image=image, a=torch.rand(2), b=torch.rand(2))
    assert StepMover().move(step, accelerator)["image"].stride() == image.to(accelerator).stride()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_policy_on_a_device_that_edits_its_input_changes_no_stored_observation(sim, mode):
    def policy(td):
        return td.set("action", td["position"].div_(2)[:1].clone())

    with mode():
        options = {"policy_device": sim, "storing_device": sim, "env_device": "cpu"}
        batch = next(iter(Collector(cartpole(50), policy, frames_per_batch=4, **options))).cpu()
    assert torch.equal(batch["position"][1:], batch["next", "position"][:-1])

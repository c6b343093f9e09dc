"""The fast paths of an env that has no adapter."""

import copy
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded

from tests.envs.stepping.programs import LOOPS, Logged, assert_as_stock, functions_called, warmed_up

HABITS = ("flat flags", "flat reward", "only done", "only terminated", "truncates", "nested", "text", "hook", "grows")


class Counter(envs.EnvBase):
    def __init__(self, log=None, habits=(), batch_size=(), device=None):
        super().__init__(batch_size=batch_size, device=device)
        self.log, self.habits, wide = [] if log is None else log, habits, (*batch_size, 1)
        observations = Composite(count=Unbounded(wide), shape=batch_size)
        if "nested" in habits:
            observations["group"] = Composite(twice=Unbounded(wide), shape=batch_size)
        if "text" in habits:
            observations["text"] = NonTensor(shape=batch_size, example_data="")
        self.observation_spec, self.action_spec = observations, Bounded(0, 1, wide)
        self.reward_spec = Unbounded(wide)
        if "truncates" in habits:
            flags = {key: Categorical(2, wide, dtype=torch.bool) for key in ("done", "terminated", "truncated")}
            self.done_spec = Composite(flags, shape=batch_size)
        if "hook" in habits:
            self._post_step_mdp_hooks = lambda stepped, root: (stepped, root.set("done", root["count"] > 1))

    def _set_seed(self, seed):
        pass

    def observe(self, count):
        data = TensorDict({"count": count}, self.batch_size, self.device)
        if "nested" in self.habits:
            data["group", "twice"] = 2 * count
        return data.set_non_tensor("text", "hello") if "text" in self.habits else data

    def _reset(self, tensordict):
        self.log.append("reset")
        return self.observe(torch.zeros(*self.batch_size, 1))

    def _step(self, tensordict):
        self.log.append(list(tensordict.keys()))
        data = self.observe(count := tensordict["count"] + tensordict["action"])
        data["reward"] = count.squeeze(-1) * 3 if "flat reward" in self.habits else count * 3
        for key, habit in (("done", "only terminated"), ("terminated", "only done")):
            if habit not in self.habits:
                data[key] = count.squeeze(-1) > 1.5 if "flat flags" in self.habits else count > 1.5
        if "grows" in self.habits and len(self.log) == 3:
            self.reward_spec = Unbounded((*self.batch_size, 1, 1))
        return data


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60, report_multiple_bugs=False, derandomize=True, deadline=None)
@given(
    habits=st.lists(st.sampled_from(HABITS), max_size=3, unique=True),
    batch_size=st.sampled_from([(), (2,)]),
    device=st.sampled_from([None, "cpu"]),
    holder=st.sampled_from(["none", "transformed", "twice transformed", "serial"]),
    loop=st.sampled_from(list(LOOPS)),
)
def test_any_program_that_runs_on_stock(habits, batch_size, device, holder, loop):
    def program(log):
        def make():
            return Counter(log, habits, batch_size, device)

        env = envs.SerialEnv(2, [make, make]) if holder == "serial" else make()
        for _ in range({"transformed": 1, "twice transformed": 2}.get(holder, 0)):
            env = envs.TransformedEnv(env, Logged(log), auto_unwrap=False)
        return LOOPS[loop](env)

    assume(assert_as_stock(program, may_fail=bool(habits)))


@pytest.mark.fixes("envs.fast_step")
def test_outputs_that_are_right_are_not_completed():
    assert not {"_step_proc_data", "_grab_and_place", "any_done"} & functions_called(warmed_up(Counter()))


@pytest.mark.fixes("envs.fast_step")
def test_the_end_of_an_episode_is_not_searched_for_nested_flags():
    data = (env := Counter()).reset().set("count", torch.tensor([9.0]))
    assert "_update_during_reset" not in functions_called(lambda: env.step_and_maybe_reset(env.rand_action(data)))


@pytest.mark.fixes("envs.fast_transformed")
def test_there_is_no_inverse_pass_where_no_transform_has_one():
    env = envs.TransformedEnv(Counter(), envs.Compose(envs.DoubleToFloat(), envs.RewardSum()))
    assert not {"inv", "_inv_call", "_complete_done"} & functions_called(warmed_up(env))


@pytest.mark.fixes("envs.fast_serial")
def test_a_serial_env_writes_straight_into_its_buffer():
    assert "update_" not in functions_called(warmed_up(envs.SerialEnv(2, Counter)))


def test_a_transform_that_gets_an_inverse_or_a_neighbour_later_is_called():
    def program(log):
        env = envs.TransformedEnv(Counter(log), envs.Compose(scale := envs.ObservationNorm(0, 2, in_keys=["count"])))
        steps = LOOPS["step"](env)
        scale.in_keys_inv = scale.out_keys_inv = ["action"]
        steps += LOOPS["step"](env)
        env.transform.transforms.append(Logged(log))
        return steps + LOOPS["step_and_maybe_reset"](env)

    assert_as_stock(program)


def test_a_partial_step_that_a_transform_asks_for_is_left_to_torchrl():
    def program(log):
        skip = Logged(log, lambda data: data.set("_step", torch.zeros(2, dtype=torch.bool)))
        return LOOPS["step"](envs.TransformedEnv(Counter(log, batch_size=(2,)), skip))

    assert_as_stock(program)


def test_an_env_need_not_be_hashable():
    class Comparable(Counter):
        __hash__ = None

    assert_as_stock(lambda log: LOOPS["step_and_maybe_reset"](Comparable(log)))


def test_a_locked_tensordict_is_refused():
    (env := Counter()).rollout(2)
    with pytest.raises(RuntimeError, match="lock"):
        env.step_and_maybe_reset(env.rand_action(env.reset()).lock_())


def test_gradients_flow_through_a_rollout():
    def program(_):
        action = torch.full((1,), 0.4, requires_grad=True)
        env = envs.TransformedEnv(Counter(), envs.RewardSum())
        env.rollout(3, lambda td: td.set("action", action * 1))["next", "episode_reward"].sum().backward()
        return [action.grad]

    assert_as_stock(program)


def test_pickles_and_copies_hold_nothing_of_the_fast_paths():
    (env := envs.TransformedEnv(Counter(), envs.StepCounter())).rollout(3)
    assert b"torchrl_devicefix" not in pickle.dumps(env)
    twin = copy.deepcopy(env)
    calls = len(env.base_env.log)
    twin.rollout(2)
    assert len(env.base_env.log) == calls < len(twin.base_env.log)

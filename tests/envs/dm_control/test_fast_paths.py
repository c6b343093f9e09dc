import contextlib
import gc
import io
import sys
import weakref
from unittest import mock

import pytest
import torch
from dm_control import suite
from dm_control.suite.wrappers import action_scale, pixels
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import Bounded, Unbounded
from torchrl.envs import (
    CatFrames,
    CatTensors,
    Compose,
    DMControlEnv,
    DMControlWrapper,
    DoubleToFloat,
    EnvBase,
    InitTracker,
    RenameTransform,
    RewardSum,
    StepCounter,
    Transform,
    TransformedEnv,
    utils,
)

from tests.envs.dm_control.helpers import SMALL, Walk, assert_same, cartpole, play
from tests.stock import stock_torchrl
from torchrl_devicefix.diagnostics import count_transfers
from torchrl_devicefix.envs.stepping.transitions import assembled
from torchrl_devicefix.testing import late_copies


def assert_as_stock(run):
    """``run`` gives stock's data, and leaves torch's generator where stock leaves it."""
    results = []
    for context in (stock_torchrl, contextlib.nullcontext):
        with context():
            torch.manual_seed(0)
            results.append([run(), torch.get_rng_state()])
    assert_same(results[1], results[0])


def calls_of(function, run):
    """Counted without patching, which the fast paths would notice."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is function.__code__ and calls.append(1))
    try:
        run()
    finally:
        sys.setprofile(None)
    return len(calls)


def stacked(env):
    stack = CatFrames(3, dim=-1, in_keys=["observation"])
    return TransformedEnv(env, Compose(CatTensors(["position", "velocity"], "observation"), DoubleToFloat(), stack))


def policy(tensordict):
    return tensordict.update({"action": torch.randn(1), "extra": {"count": torch.ones(2)}})


def recurrent_policy(tensordict):
    return policy(tensordict).set(("next", "memory"), torch.rand(2))


@pytest.mark.parametrize(("domain", "task"), suite.ALL_TASKS)
def test_every_task_gives_stocks_data(domain, task):
    env = DMControlEnv(domain, task, _seed=0)
    env._env._step_limit = 3

    def run():
        env.set_seed(0)
        return [env.rollout(5, break_when_any_done=False), *play(env, 2), env.rollout(4, env.rand_action)]

    assert_as_stock(run)


ENVS = {
    "plain": cartpole,
    "cpu": lambda: cartpole(device="cpu"),
    "frame_skip": lambda: cartpole(frame_skip=2),
    "unlocked": lambda: cartpole(spec_locked=False),
    "flat": lambda: cartpole(environment_kwargs={"flat_observation": True}),
    "stacked": lambda: stacked(cartpole()),
    "counted": lambda: TransformedEnv(cartpole(device="cpu"), Compose(StepCounter(3), InitTracker(), RewardSum())),
    "nested": lambda: TransformedEnv(cartpole(), RenameTransform(["position"], [("inner", "position")])),
}
OPERATIONS = {
    "rollout": lambda env: env.rollout(7),
    "one step": lambda env: env.rollout(1),
    "to the end": lambda env: env.rollout(5, break_when_any_done=False),
    "nonstop": lambda env: env.rollout(12, break_when_any_done=False, return_contiguous=True),
    "truncated": lambda env: env.rollout(3, set_truncated=True),
    "all done": lambda env: env.rollout(7, break_when_all_done=True),
    "policy": lambda env: env.rollout(7, policy),
    "recurrent": lambda env: env.rollout(7, recurrent_policy, break_when_any_done=False),
    "recurrent, early": lambda env: env.rollout(7, recurrent_policy),
    "continued": lambda env: [env.rollout(3, auto_reset=False, tensordict=(start := env.reset())), start],
    "actions": lambda env: env.rollout(9, actions=torch.rand(3, 1)),
    "steps": lambda env: play(env, 7, env.reset()),
    "both": lambda env: env.step_and_maybe_reset(policy(env.reset())),
    "on a device": lambda env: env.step_and_maybe_reset(policy(env.reset().to("cpu"))),
    "past the end": lambda env: [env.rand_step(start.copy()) for start in [env.reset()] * 7],
    "skipped": lambda env: env.step(policy(env.reset()).set("_step", torch.tensor(False))),
    "narrower": lambda env: env.action_spec.space.high.mul_(0.5).clone(),
}


@pytest.mark.parametrize("name", ENVS)
def test_every_operation_gives_stocks_data(name):
    assert_as_stock(lambda: [operation(env) for env in [ENVS[name]()] for operation in [*OPERATIONS.values()] * 2])


@settings(max_examples=12)
@given(name=st.sampled_from(list(ENVS)), operations=st.lists(st.sampled_from(list(OPERATIONS)), max_size=4))
def test_any_sequence_gives_stocks_data(name, operations):
    assert_as_stock(lambda: [OPERATIONS[operation](env) for env in [ENVS[name]()] for operation in operations])


EDITS = {
    "nothing": lambda seen: None,
    "in place": lambda seen: seen[-1]["position"].add_(1),
    "replaced": lambda seen: seen[-1].set("position", seen[-1]["position"] * 2),
    "narrowed": lambda seen: seen[-1].set("velocity", seen[-1]["velocity"].float()),
    "reshaped": lambda seen: seen[-1]["velocity"].unsqueeze_(0),
    "tracked": lambda seen: seen[-1]["velocity"].requires_grad_(),
    "a number": lambda seen: seen[-1].set("number", torch.rand(())),
    "ragged": lambda seen: seen[-1].set("ragged", torch.rand(1 + len(seen) % 3)),
    "nested": lambda seen: seen[-1].set(("inner", "number"), torch.rand(1)),
    "ahead": lambda seen: seen[-1].set(("next", "memory"), torch.rand(2)).set("late", torch.rand(2)),
    "earlier, in place": lambda seen: len(seen) > 1 and seen[0]["next", "reward"].add_(1),
    "earlier, replaced": lambda seen: len(seen) > 1 and seen[-2].set(("next", "reward"), torch.rand(1)),
}


def edited_rollout(env, edits):
    seen = []

    def editing(tensordict):
        seen.append(tensordict.set("action", torch.randn(1)))
        EDITS[edits[len(seen) % len(edits)]](seen)
        return tensordict

    env.set_seed(0)
    rollout = env.rollout(4, editing, trust_policy=True)
    tracked = [leaf.requires_grad for step in rollout for leaf in step.values(True, True)]
    return [list(rollout), torch.tensor([type(rollout) is TensorDict, rollout.names == ["time"], *tracked])]


def test_a_policy_that_edits_its_inputs_gives_stocks_data():
    env = cartpole()

    @settings(max_examples=60)
    @given(edits=st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=3))
    def check(edits):
        assert_as_stock(lambda: edited_rollout(env, edits))

    check()


def test_empty_entries_of_different_shapes_keep_them():
    entries = iter([torch.zeros(0), torch.zeros(0, 3)])
    rollout = cartpole().rollout(
        2, lambda step: step.update({"action": torch.ones(1), "found": next(entries)}), trust_policy=True
    )
    assert [step["found"].shape for step in rollout] == [(0,), (0, 3)]


@pytest.mark.parametrize("make", [cartpole, lambda **options: stacked(cartpole(**options))])
def test_a_device_gets_stocks_data(accelerator, make):
    with late_copies():
        assert_as_stock(lambda: [OPERATIONS[name](make(device=accelerator)) for name in ("nonstop", "steps", "policy")])


def test_a_flag_that_a_transform_sets_in_place_is_seen(accelerator):
    class Stop(Transform):
        def _step(self, tensordict, outputs):
            outputs["done"].fill_(True)
            return outputs

    assert TransformedEnv(cartpole(device=accelerator), Stop()).rollout(4).shape == (1,)


def test_termination_gives_stocks_flags():
    def run():
        env = cartpole(steps=100)
        env.task.get_termination = lambda physics: 0.0 if physics.time() > 0.025 else None
        data = env.rollout(8, break_when_any_done=False)
        assert data["next", "terminated"].sum() == 2
        return [data, *play(env, 4)]

    assert_as_stock(run)


@pytest.mark.fixes("dm_control.fast_step")
@pytest.mark.parametrize("operation", ["rollout", "nonstop", "policy", "steps", "past the end"])
def test_generic_checks_are_skipped(operation):
    env = cartpole()
    assert calls_of(EnvBase._step_proc_data, lambda: OPERATIONS[operation](env)) == 0
    assert calls_of(Bounded.rand, lambda: env.rand_action(env.reset())) == 0


@pytest.mark.fixes("dm_control.fast_transformed")
@pytest.mark.parametrize("operation", ["rollout", "steps"])
def test_generic_checks_are_skipped_under_transforms(operation):
    env = stacked(cartpole())
    assert calls_of(utils._StepMDP.__call__, lambda: OPERATIONS[operation](env)) == 0


@pytest.mark.fixes("dm_control.fast_step")
@pytest.mark.parametrize("make", [cartpole, lambda **options: stacked(cartpole(**options))])
def test_transfers_of_a_step(sim, make):
    env = make(steps=50, device=sim)
    tensordict = env.rand_action(env.reset())
    with count_transfers() as transfers:
        for _ in range(10):
            _, tensordict = env.step_and_maybe_reset(tensordict)
    assert (transfers.uploads, transfers.downloads) == (10, 10)
    assert transfers.waits <= 10


@pytest.mark.fixes("dm_control.fast_step")
@pytest.mark.parametrize("options", [{}, {"spec_locked": False}])
def test_a_step_renders_once(options):
    simulator = suite.load("cartpole", "swingup", {"time_limit": 0.059})
    env = DMControlWrapper(simulator, from_pixels=True, render_kwargs=SMALL, frame_skip=4, **options)
    assert calls_of(type(env.physics).render, lambda: env.rollout(5)) == 3  # the reset, a step, and half a step


def test_rendering_once_gives_stocks_pixels():
    simulator = suite.load("cartpole", "swingup", {"time_limit": 0.059})
    env = DMControlWrapper(simulator, from_pixels=True, render_kwargs=SMALL, frame_skip=4)

    def run():
        env.set_seed(0)
        return [env.rollout(5, break_when_any_done=False), *(env.rand_step() for _ in range(3))]

    assert_as_stock(run)


def test_renders_once_below_an_action_wrapper():
    inner = pixels.Wrapper(suite.load("cartpole", "swingup"), render_kwargs=SMALL)
    env = DMControlWrapper(action_scale.Wrapper(inner, 0, 1), frame_skip=3)
    assert calls_of(type(env.physics).render, lambda: env.rollout(2)) == 3


def test_a_subclass_that_reads_skipped_frames_gets_them():
    frames = []

    class Pooling(DMControlEnv):
        def _output_transform(self, time_step):
            frames.append(time_step.observation["pixels"])
            return super()._output_transform(time_step)

    Pooling("cartpole", "swingup", from_pixels=True, render_kwargs=SMALL, frame_skip=3).rollout(1)
    assert len(frames) == 4


@pytest.mark.parametrize("subclass", [True, False])
@pytest.mark.parametrize(
    "method",
    [
        *("step", "_step", "_reset", "reset", "read_obs", "read_reward", "read_action", "read_done", "rand_action"),
        *("_output_transform", "_step_proc_data", "step_and_maybe_reset", "maybe_reset", "any_done"),
    ],
)
def test_an_overridden_method_is_called_as_on_stock(method, subclass):
    def run():
        calls = []

        def spy(self, *args, **kwargs):
            calls.append(1)
            return getattr(DMControlEnv, method)(self, *args, **kwargs)

        env = type("Mine", (DMControlEnv,), {method: spy} if subclass else {})("cartpole", "swingup", _seed=0)
        env._env._step_limit = 3
        env.rollout(2)
        if not subclass:
            setattr(env, method, spy.__get__(env))
        return [env.rollout(5), env.rollout(5, break_when_any_done=False), torch.tensor(len(calls))]

    assert_as_stock(run)


@pytest.mark.parametrize("wrap", [lambda env: env, stacked])
def test_callbacks_and_hooks_run(wrap):
    def hook(stepped, root):
        return stepped.set("seen", torch.ones(1)), root

    env, callback = wrap(cartpole()), mock.Mock()
    env.rollout(4, callback=callback)
    assert callback.call_count == 3
    getattr(env, "base_env", env)._post_step_mdp_hooks = hook
    assert "seen" in env.rollout(3)
    assert "seen" in env.step_and_maybe_reset(env.rand_action(env.reset()))[0]


def test_an_info_reader_and_type_checks_run():
    env, reader = cartpole(), mock.Mock(return_value=None)
    env.rollout(2)
    env.run_type_checks = True
    assert calls_of(EnvBase._step_proc_data, lambda: env.rollout(2)) == 2
    env.run_type_checks = False
    env.set_info_dict_reader(reader).rollout(2)
    assert reader.call_count == 3


def test_changes_after_the_first_step_are_followed():
    class Squeeze(Transform):
        def _step(self, tensordict, outputs):
            return outputs.set("reward", outputs["reward"].squeeze())

    def run():
        env = cartpole()
        transformed = TransformedEnv(env)
        data = [env.rollout(2), transformed.rollout(2)]
        env.reward_spec = Unbounded((1,), dtype=torch.float32)
        env.action_spec = Bounded(0, 0.5, (1,))
        transformed.append_transform(StepCounter(2)).append_transform(Squeeze())
        return [*data, env.rollout(2), transformed.rollout(3)]

    assert_as_stock(run)


@pytest.mark.parametrize("options", [{}, {"spec_locked": False}])
def test_later_steps_leave_earlier_data_alone(options):
    env = DMControlWrapper(Walk(0), **options)
    outputs, copies = [env.reset()], []
    for _ in range(6):
        copies.append(outputs[-1].clone())
        outputs.append(env.step_and_maybe_reset(env.rand_action())[0]["next"])
    assert_same(outputs[:-1], copies)


def test_a_long_run_of_steps_gives_stocks_data():
    assert_as_stock(lambda: play(env := cartpole(steps=45), 100, env.reset()))


def test_entries_share_no_memory(accelerator):
    for env in (cartpole(), cartpole(device=accelerator)):
        for data in (env.rollout(3), env.rand_step(env.reset()), *play(env, 3)):
            storages = [tensor.untyped_storage().data_ptr() for tensor in data.values(True, True)]
            assert len(set(storages)) == len(storages)
            torch.save(data, io.BytesIO())


def test_modes_of_autograd_can_alternate():
    env = cartpole()
    with torch.inference_mode():
        play(env, 2, env.reset())
    assert not any(tensor.is_inference() for tensor in play(env, 2)[0].values())
    assert env.rollout(2, lambda td: td.set("action", torch.ones(1, requires_grad=True)))["action"].requires_grad


# pytest would keep the warning that dm_control draws from NumPy 2.5 at every step.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stepping_keeps_nothing():
    env = stacked(cartpole(steps=50))
    play(env, 100, env.reset())
    gc.collect()
    before = sys.getallocatedblocks()
    play(env, 600, env.reset())
    gc.collect()
    assert sys.getallocatedblocks() - before < 550
    base = weakref.ref(env.base_env)
    del env
    gc.collect()
    assert base() is None


def test_the_shortcut_builds_an_ordinary_tensordict():
    assert vars(assembled({}, None)) == vars(TensorDict._new_unsafe({}, torch.Size()))
    assert not [name for name, value in vars(assembled(None, None)).items() if isinstance(value, dict | list | set)]

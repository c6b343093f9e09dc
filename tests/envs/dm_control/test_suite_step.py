"""Single envs and unedited SerialEnvs step suite tasks by formulas. Whatever a script does, they equal stock."""

import copy
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from dm_control import suite
from dm_control.rl import control
from torchrl.envs import (
    CatTensors,
    Compose,
    DMControlEnv,
    DMControlWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
)

from tests.envs.dm_control.batches import exercise
from tests.envs.dm_control.helpers import Walk, assert_same, cartpole, play
from tests.stock import stock_torchrl


@functools.cache
def _walker():
    with stock_torchrl():
        return DMControlEnv("walker", "walk", _seed=0, time_limit=0.12)


class Lazy(suite.walker.PlanarWalker):
    def get_reward(self, physics):
        return -abs(physics.control()).sum()


EDITS = {
    "state": lambda env, _: env.physics.data.qvel.fill(1.0),
    "model": lambda env, _: env.physics.model.body_mass.__imul__(2),
    "integrator": lambda env, _: setattr(env.physics.model.opt, "integrator", 1),
    "setting": lambda env, _: setattr(env.task, "_move_speed", 0),
    "constant": lambda _, patch: patch.setattr(suite.walker, "_STAND_HEIGHT", 3.0),
    "substeps": lambda env, _: setattr(env._env, "_n_sub_steps", 1),
    "limit": lambda env, _: setattr(env._env, "_step_limit", 3),
    "legacy": lambda env, _: setattr(env.physics, "legacy_step", False),
    "task method": lambda env, _: setattr(env.task, "get_reward", lambda physics: 7.0),
    "physics method": lambda env, _: setattr(env.physics, "torso_height", lambda: np.float64(0.5)),
    "own step": lambda env, _: setattr(env._env, "step", lambda a, step=env._env.step: step(-a)),
    "class method": lambda _, patch: patch.setattr(suite.walker.Physics, "torso_upright", lambda _: 0.0),
    "module": lambda _, patch: patch.setattr(suite.walker, "rewards", SimpleNamespace(tolerance=lambda *_, **__: 0.5)),
    "task class": lambda env, _: setattr(env.task, "__class__", Lazy),
    "task": lambda env, _: setattr(env._env, "_task", suite.walker.PlanarWalker(8, random=1)),
    "reload": lambda env, _: env.physics.reload_from_xml_string(*suite.walker.get_model_and_assets()),
    "colours": lambda env, _: setattr(env.task, "visualize_reward", True),
}


@pytest.mark.parametrize("batched", [False, True], ids=["single", "serial"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_in_the_middle_of_an_episode_does_what_it_does_on_stock(name, batched):
    def run():
        env = SerialEnv(2, functools.partial(copy.deepcopy, _walker())) if batched else copy.deepcopy(_walker())
        outputs = play(env, 2, env.reset())
        edited = env._envs[1] if batched else env
        with pytest.MonkeyPatch.context() as patch:
            EDITS[name](edited, patch)
            outputs += play(env, 5)
        live = (edited.physics.get_state(), edited.physics.data.xpos, edited.physics.model.mat_rgba)
        return [*outputs, *play(env, 1), *map(torch.tensor, live)]

    actual = run()
    with stock_torchrl():
        assert_same(actual, run())


@pytest.mark.parametrize("options", [{"frame_skip": 2}, {"environment_kwargs": {"flat_observation": True}}], ids=str)
def test_options_give_what_they_give_on_stock(options):
    single = cartpole(**options)

    def run():
        serial = SerialEnv(2, [lambda: copy.deepcopy(single), lambda: copy.deepcopy(single)])
        return [*exercise(serial), copy.deepcopy(single).rollout(9, break_when_any_done=False)]

    actual = run()
    with stock_torchrl():
        assert_same(actual, run())


def test_an_unstable_simulation_raises_or_only_logs_as_on_stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log

    def run():
        env = copy.deepcopy(_walker())
        tensordict = env.reset().set("action", torch.full((6,), torch.nan, dtype=torch.float64))
        with pytest.raises(control.PhysicsError, match="mjWARN_BADCTRL"):
            env.step(tensordict.clone())
        with env.physics.suppress_physics_errors():
            return [env.step(tensordict), torch.tensor(env._env._step_count)]

    actual = run()
    with stock_torchrl():
        assert_same(actual, run())


@pytest.mark.fixes("dm_control.fast_serial")
def test_a_serial_env_makes_no_tensordict_for_each_env():
    env = SerialEnv(2, functools.partial(copy.deepcopy, _walker()))
    tensordict = env.rand_action(env.reset())
    kind = type(tensordict)
    with mock.patch.object(kind, "update_", autospec=True, side_effect=kind.update_) as update:
        env.step(tensordict)
    assert not update.called


def test_a_serial_env_of_other_dm_envs_and_of_subclasses_gives_what_upstreams_loop_gives():
    class Halved(DMControlEnv):
        def _step(self, tensordict):
            return super()._step(tensordict.set("action", tensordict["action"] / 2))

    for make in (lambda: DMControlWrapper(Walk()), lambda: Halved("cartpole", "balance")):
        env = SerialEnv(2, make)
        actual = exercise(env)
        with mock.patch.object(SerialEnv, "select_and_clone", autospec=True, side_effect=SerialEnv.select_and_clone):
            assert_same(actual, exercise(env))


def test_a_serial_env_of_envs_with_transforms_gives_what_it_gives_on_stock():
    class Irregular(Transform):
        def _step(self, tensordict, outputs):
            if tensordict["step_count"] == 1:
                del outputs["height"]
            return outputs.set("reward", outputs["reward"].half()) if tensordict["step_count"] == 2 else outputs

    def make():
        join = CatTensors(["orientations", "velocity"], "observation")
        return TransformedEnv(copy.deepcopy(_walker()), Compose(join, RewardSum(), StepCounter(4), Irregular()))

    actual = exercise(SerialEnv(2, make))
    with stock_torchrl():
        assert_same(actual, exercise(SerialEnv(2, make)))


def test_a_serial_env_on_a_device_gives_what_upstreams_loop_gives(accelerator):
    env = SerialEnv(2, functools.partial(copy.deepcopy, _walker()), device=accelerator)
    actual = exercise(env)
    with mock.patch.object(SerialEnv, "select_and_clone", autospec=True, side_effect=SerialEnv.select_and_clone):
        assert_same(actual, exercise(env))

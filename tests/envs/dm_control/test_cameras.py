"""A simulation keeps its cameras."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
from dm_control import suite
from dm_control.mujoco import engine
from torchrl.envs import DMControlWrapper

from tests.envs.dm_control.helpers import SMALL
from tests.stock import stock_torchrl

PLAIN = {"shadow": False, "reflection": False}


@pytest.mark.fixes("dm_control.cameras")
def test_the_steps_of_a_pixel_env_build_no_scene():
    options = {**SMALL, "render_flag_overrides": PLAIN}
    env = DMControlWrapper(suite.load("cartpole", "balance"), from_pixels=True, render_kwargs=options)
    env.reset()
    with mock.patch.object(engine.wrapper, "MjvScene", wraps=engine.wrapper.MjvScene) as scene:
        env.rollout(2)
    assert scene.call_count == 0


def test_the_frames_are_stocks_whatever_happens_between_them():
    def frames():
        physics = suite.load("cartpole", "balance", {"random": 0}).physics
        found = []

        def darken(_, scene):
            scene.flags[:] = 0

        def take(*args, **kwargs):
            found.append(physics.render(16, 20, *args, **kwargs))

        for _ in range(2):
            take()
            take("fixed", render_flag_overrides=PLAIN)
            take("fixed", scene_callback=darken)
            take("fixed", segmentation=True)
            take(camera_id="fixed", depth=True)
            take("fixed")
            physics.data.qpos[:] += 0.5
            physics.model.stat.extent *= 1.5
            physics.forward()
        physics.free(), physics.reload_from_xml_string(*suite.pendulum.get_model_and_assets())
        take()
        return found

    actual = frames()
    with stock_torchrl():
        expected = frames()
    assert not np.array_equal(expected[0], expected[6])
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_errors_and_patches_are_as_on_stock_and_the_physics_is_freed():
    physics = suite.load("cartpole", "balance").physics
    physics.render(**SMALL)
    with pytest.raises(TypeError, match="multiple values"):
        physics.render(8, height=8)
    with mock.patch.object(engine.Camera, "render", lambda *_, **__: "patched"):
        assert physics.render(**SMALL) == "patched"
    physics.model.vis.global_.offwidth = 2
    with pytest.raises(ValueError, match="framebuffer width"):
        physics.render(**SMALL)
    reference = weakref.ref(physics)
    del physics
    gc.collect()
    assert reference() is None

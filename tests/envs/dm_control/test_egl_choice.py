import os
from unittest import mock

import pytest

from tests.envs.dm_control.helpers import cartpole
from tests.envs.dm_control.test_environment import import_again_on_gpus


@pytest.fixture(autouse=True)
def _own_variables():
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.endswith("EGL_DEVICE_ID")]:
            del os.environ[name]
        yield


@pytest.mark.fixes("dm_control.egl_device")
def test_the_choice_reaches_dm_control_and_a_worker_may_make_its_own():
    os.environ["EGL_DEVICE_ID"] = "0"
    import_again_on_gpus(3)
    assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == "0"
    os.environ["EGL_DEVICE_ID"] = "2"
    cartpole()
    assert os.environ["MUJOCO_EGL_DEVICE_ID"] == "2"


def test_dm_controls_own_variable_wins():
    os.environ.update(EGL_DEVICE_ID="1", MUJOCO_EGL_DEVICE_ID="0")
    import_again_on_gpus(3)
    assert os.environ["MUJOCO_EGL_DEVICE_ID"] == "0"


def test_torchrls_pick_is_not_passed_on():
    import_again_on_gpus(3)
    cartpole()
    assert "EGL_DEVICE_ID" in os.environ and "MUJOCO_EGL_DEVICE_ID" not in os.environ

"""What depends on the process: OpenGL, environment variables, and dm_control being installed."""

import importlib
import os
import sys
from unittest import mock

import pytest
import torchrl.envs.libs
from dm_control import _render
from torchrl.envs import DMControlEnv

from tests.envs.dm_control.helpers import cartpole
from tests.processes import run_code
from torchrl_devicefix.swap.catalogue import all_fixes, call_hook

UPSTREAM = "torchrl.envs.libs.dm_control"


def import_again_on_gpus(count):
    with (
        mock.patch.dict(sys.modules),
        mock.patch.object(torchrl.envs.libs, "dm_control"),
        mock.patch("torch.cuda.device_count", return_value=count),
    ):
        del sys.modules[UPSTREAM]
        importlib.import_module(UPSTREAM)


@pytest.mark.fixes("dm_control.egl_device")
def test_the_users_egl_device_is_kept():
    with mock.patch.dict(os.environ, EGL_DEVICE_ID="0"):
        import_again_on_gpus(2)
        assert os.environ["EGL_DEVICE_ID"] == "0"


def test_workers_are_still_spread_over_gpus():
    with mock.patch.dict(os.environ):
        os.environ.pop("EGL_DEVICE_ID", None)
        for pid in (10, 11):  # a parent, then the worker that inherits its variables
            with mock.patch("os.getpid", return_value=pid):
                import_again_on_gpus(3)
            assert os.environ["EGL_DEVICE_ID"] == str(1 + pid % 2)


@pytest.mark.fixes("dm_control.gl_errors", match="Regex pattern did not match")
@pytest.mark.parametrize(
    "run", [lambda: cartpole(from_pixels=True), lambda: DMControlEnv("quadruped", "escape").reset()]
)
def test_a_missing_back_end_is_explained(run):
    with (
        mock.patch.object(_render, "Renderer", _render._no_renderer()),
        pytest.raises(RuntimeError, match=r"MUJOCO_GL=egl.*libegl1"),
    ):
        run()


def test_other_rendering_errors_are_left_alone():
    with pytest.raises(ValueError, match="camera_id"):
        cartpole(from_pixels=True, camera_id=99)


def test_a_late_import_with_several_gpus_and_no_dm_control():
    script = """
        import os, sys, warnings
        from unittest import mock
        sys.modules.update(dict.fromkeys(["dm_control", "dm_env"]))
        with mock.patch("torch.cuda.device_count", return_value=2):
            import torchrl.envs
        assert os.environ["EGL_DEVICE_ID"] == "1"
        with warnings.catch_warnings(record=True) as caught:
            import torchrl_devicefix
        assert not caught, caught[0]
        assert os.environ["EGL_DEVICE_ID"] == "0"
        states = {fix.name: fix.state for fix in torchrl_devicefix.status() if fix.name.startswith("dm_control.")}
        assert states.pop("dm_control.cameras") == "waiting" and set(states.values()) == {"active"}
    """
    run_code(script, EGL_DEVICE_ID="0")


def test_a_back_end_that_fails_to_load_is_explained(tmp_path, monkeypatch):
    (tmp_path / "glfw.py").write_text("None.eglQueryString")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "glfw", raising=False)
    with (
        pytest.raises(RuntimeError, match="apt install libegl1"),
        call_hook(all_fixes()["dm_control.gl_errors"].during_import),
    ):
        importlib.import_module("glfw")

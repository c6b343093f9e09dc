"""Fixtures for the whole suite: the second device, and stock torchrl."""

import copy
import functools
import gc
import multiprocessing
import os
from unittest import mock

os.environ.setdefault("MUJOCO_GL", "egl")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a hundred subprocesses compiles the package anew

import pytest
import tensordict  # noqa: F401 - it imports Triton, which crashes if dm_control has loaded Mesa first
import torch
from hypothesis import settings

import torchrl_devicefix
from torchrl_devicefix.testing import simulated_device

pytest_plugins = ["tests.stock", "pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="sim", help="the second device: sim (default), cuda, mps, ...")


def pytest_configure(config):
    gc.set_threshold(50_000)
    if config.getoption("--device") == "sim":
        simulated_device()  # before any backward pass


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # a forked worker collects at its exit, which would copy the whole heap


@pytest.fixture(scope="session", autouse=True)
def _models_compiled_once():
    """Compiling a DMControl model, mostly its textures, takes far longer than copying it."""
    import mujoco

    compile_model = mujoco.MjModel.from_xml_string
    compiled = functools.lru_cache(16)(lambda xml, assets: compile_model(xml, dict(assets)))

    def copy_of_compiled(xml, assets=None):
        return copy.copy(compiled(xml, tuple((assets or {}).items())))

    with mock.patch.object(mujoco.MjModel, "from_xml_string", staticmethod(copy_of_compiled)):
        yield


@pytest.fixture(scope="session")
def accelerator(request):
    """The second device, with its index."""
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def sim(accelerator):
    """The simulated device, for tests of its counters and options. They are skipped on a real one."""
    if accelerator.type != "sim":
        pytest.skip("needs the simulated device")
    return accelerator


@pytest.fixture(autouse=True)
def _patched_and_seeded():
    torch.manual_seed(0)
    yield
    torchrl_devicefix.patch()


def start_workers_by(method, monkeypatch):
    for module in ("torchrl._utils", "torchrl.envs.batched_envs"):
        monkeypatch.setattr(f"{module}._get_default_mp_start_method", lambda: method)


@pytest.fixture
def forked(monkeypatch):
    """Workers start without importing torch again."""
    start_workers_by("fork", monkeypatch)


@pytest.fixture
def served(monkeypatch):
    """The same for workers that use an accelerator, which a fork of this process cannot."""
    multiprocessing.set_forkserver_preload(["torchrl.collectors"])
    start_workers_by("forkserver", monkeypatch)

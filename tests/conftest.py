"""Fixtures for the whole suite: the second device, and stock torchrl."""

import gc
import multiprocessing
import os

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


@pytest.fixture
def forked(monkeypatch):
    """Workers start without importing torch again."""
    monkeypatch.setattr("torchrl._utils._get_default_mp_start_method", lambda: "fork")


@pytest.fixture
def served(monkeypatch):
    """The same for workers that use an accelerator, which a fork of this process cannot."""
    multiprocessing.set_forkserver_preload(["torchrl.collectors"])
    monkeypatch.setattr("torchrl._utils._get_default_mp_start_method", lambda: "forkserver")

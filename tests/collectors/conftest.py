import multiprocessing

import pytest
import torchrl._utils


@pytest.fixture
def forked(monkeypatch):
    """Workers start without importing torch again."""
    monkeypatch.setattr(torchrl._utils, "_get_default_mp_start_method", lambda: "fork")


@pytest.fixture
def served(monkeypatch):
    """The same for workers that use an accelerator, which a fork of this process cannot."""
    multiprocessing.set_forkserver_preload(["torchrl.collectors"])
    monkeypatch.setattr(torchrl._utils, "_get_default_mp_start_method", lambda: "forkserver")

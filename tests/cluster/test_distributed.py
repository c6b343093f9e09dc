import importlib.util

import pytest

import torchrl_devicefix
from torchrl_devicefix.swap.switchboard import selection

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("submitit"), reason="needs submitit")


@pytest.mark.fixes("cluster.distributed", match="workers are fixed")
def test_gloo_workers_get_the_drivers_selection(driver):
    torchrl_devicefix.patch(only=selection(), skip="modules.specs")
    first, last = driver("torch_collector", kind="DistributedCollector")
    assert first["workers"] == 1 and first["frames_shift"]
    assert (first["action"], last["action"]) == ({0.25}, {-0.5})
    assert first["anneals"] == {True}, "workers are fixed"
    assert first["specs_follow"] == {False}


@pytest.mark.parametrize("kind", ["DistributedSyncCollector", "RPCCollector"])
def test_the_other_collectors_fix_their_workers(driver, kind):
    first, _ = driver("torch_collector", kind=kind)
    assert first["workers"] == 1 and first["anneals"] == first["specs_follow"] == {True}


def test_a_worker_that_started_before_the_driver_is_fixed(driver):
    first, _ = driver("delayed_collector")
    assert first["workers"] == 1 and first["anneals"] == {True}


def test_the_delayed_launchers_main_job_is_fixed(driver):
    assert driver("delayed_main_job") == "finished"


def test_every_job_without_the_package_is_named(driver, other_installs):
    with pytest.raises(RuntimeError, match="DistributedCollector cannot give every worker the fixes") as raised:
        driver("torch_collector", kind="DistributedCollector", workers=2, path=other_installs["missing"])
    for rank in (1, 2):
        raised.match(rf"rank {rank} \(job \d+\) on localhost \(.*\) lacks torchrl_devicefix\n")


def test_an_rpc_worker_without_this_version_is_named(fresh_driver, other_installs):
    with pytest.raises(RuntimeError, match=r"COLLECTOR_NODE_1 on localhost \(.*\) has torchrl_devicefix 0\.0\.1\n"):
        fresh_driver("torch_collector", kind="RPCCollector", path=other_installs["old"])


def test_a_delayed_worker_without_this_version_is_named(driver, other_installs):
    with pytest.raises(RuntimeError, match=r"rank 1 on localhost \(.*\) has torchrl_devicefix 0\.0\.1\n"):
        driver("delayed_collector", path=other_installs["old"])


def test_a_job_that_dies_at_its_start_is_named(driver, tmp_path):
    (tmp_path / "submitit.py").write_text("raise SystemExit(1)")
    with pytest.raises(RuntimeError, match=r"rank 1 \(job \d+\) ended before it could answer"):
        driver("torch_collector", kind="DistributedSyncCollector", path=str(tmp_path))


@pytest.mark.fixes("collectors.distributed_exit")
def test_a_script_with_a_live_collector_exits_with_its_own_status(driver):
    assert driver("exit_status") == 3

"""Workers get their parent's fixes. The first two tests pin private parts of multiprocessing."""

import multiprocessing

import pytest
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv, ParallelEnv, RewardScaling, TransformedEnv

import torchrl_devicefix
from tests.processes import python

METHODS = multiprocessing.get_all_start_methods()

SCRIPT = """
import multiprocessing, sys
{top}
at_top_level = "torchrl_devicefix" in sys.modules

def report(results, depth):
    if depth:
        child = multiprocessing.Process(target=report, args=(results, depth - 1))
        child.start()
        child.join()
        return
    rows = sys.modules["torchrl_devicefix"].status()
    results.put(([row.name for row in rows if row.state != "off"], at_top_level))

if __name__ == "__main__":
    import torchrl_devicefix
    multiprocessing.set_start_method(sys.argv[1])
    results = multiprocessing.Queue()
    for depth, choice in enumerate([["recorder.deterministic"], []]):
        torchrl_devicefix.patch(only=choice, skip="cluster")
        worker = multiprocessing.Process(target=report, args=(results, depth))
        worker.start()
        names, early = results.get(timeout=60)
        assert names == choice, names
        assert early or sys.argv[1] == "fork"
        worker.join()
"""


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("top", ["", "import torchrl_devicefix; torchrl_devicefix.patch()"], ids=["guarded", "top"])
def test_children_and_grandchildren_repeat_the_selection(tmp_path, method, top):
    (tmp_path / "script.py").write_text(SCRIPT.format(top=top))
    assert python(tmp_path / "script.py", method).stderr == ""


def test_the_launcher_reaches_workers(tmp_path):
    script = SCRIPT.format(top="").replace("    import torchrl_devicefix\n", "")
    (tmp_path / "script.py").write_text(
        script.replace("torchrl_devicefix.patch", "sys.modules['torchrl_devicefix'].patch")
    )
    assert python("-m", "torchrl_devicefix", "run", tmp_path / "script.py", "spawn").stderr == ""


def reporting_env():
    """Its reward is 1 where the recorder's default is fixed and its state_dict is not, and else 0."""
    from torchrl.trainers import LogValidationReward

    hook = LogValidationReward(record_interval=1, record_frames=1, policy_exploration=None)
    as_chosen = hook.exploration_type.name == "DETERMINISTIC" and not hasattr(hook.state_dict, "__wrapped__")
    return TransformedEnv(GymEnv("Pendulum-v1"), RewardScaling(loc=float(as_chosen), scale=1e-6))


@pytest.mark.parametrize("method", METHODS)
def test_parallel_env_workers(method):
    torchrl_devicefix.patch(skip="recorder.state")
    env = ParallelEnv(1, reporting_env, mp_start_method=method)
    try:
        assert env.rollout(1)["next", "reward"].item() == pytest.approx(1, abs=1e-3)
    finally:
        env.close()


def test_collector_workers():
    torchrl_devicefix.patch(skip="recorder.state")
    collector = MultiSyncCollector([reporting_env], None, frames_per_batch=1, total_frames=1)
    try:
        assert next(iter(collector))["next", "reward"].item() == pytest.approx(1, abs=1e-3)
    finally:
        collector.shutdown()

import importlib.util

import pytest

import torchrl_devicefix
from torchrl_devicefix.swap.switchboard import selection

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")


@pytest.mark.fixes("cluster.ray", match="workers are fixed")
def test_ray_workers_get_the_drivers_selection(driver):
    workers = 2 if selection() else 1
    torchrl_devicefix.patch(only=selection(), skip="modules.specs")
    first, last = driver("ray_collector", paths=[None] * workers)
    assert first["workers"] == workers and first["frames_shift"]
    assert (first["action"], last["action"]) == ({0.25}, {-0.5})
    assert first["anneals"] == {True}, "workers are fixed"
    assert first["specs_follow"] == {False}


def test_ray_workers_without_this_version_are_named(driver, other_installs):
    with pytest.raises(RuntimeError, match="RayCollector cannot give every worker the fixes") as raised:
        driver("ray_collector", paths=[other_installs["missing"], other_installs["old"]])
    raised.match(r"worker 0 on localhost \(.*python.*\) lacks torchrl_devicefix\n")
    raised.match(r"worker 1 on localhost \(.*\) has torchrl_devicefix 0\.0\.1\n")


def test_the_evaluation_worker_is_fixed_before_its_init_function(driver):
    assert driver("ray_evaluation") > 0


def test_the_example_collects_three_batches(driver):
    assert driver("ray_example").count("200 frames, mean reward 0.") == 3


@pytest.mark.fixes("collectors.ray_loads", match="one worker is the saved run")
def test_one_state_for_all_workers_resumes_one_of_them_at_the_next_batch(driver):
    repeats, distinct, after_a_failed_load = driver("ray_load")
    assert sorted(repeats) == [False, True], "one worker is the saved run"
    assert distinct == 2
    assert after_a_failed_load == [0.25, 0.25]


def test_an_evaluator_saves_its_actors_env_and_dumps_its_videos(driver, tmp_path):
    unbroken, resumed = driver("ray_evaluator_state", folder=tmp_path)
    assert resumed == unbroken
    assert {file.name for file in tmp_path.iterdir()} == {"video0", "video1", "video7"}

"""The recorder's state, and the statistics that it takes from training."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.collectors import Collector
from torchrl.envs import (
    CatFrames,
    DMControlEnv,
    EnvCreator,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    VecNormV2,
)

from tests.stock import stock_torchrl
from tests.trainers.recorder.toys import make_policy, recorder, transformed


def shifted(loc=0.0):
    return transformed(ObservationNorm(torch.tensor([loc]), torch.ones(1), in_keys=["observation"]))


def stacked():
    return transformed(CatFrames(2, dim=-1, in_keys=["observation"]))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def first_observation(hook):
    hook.log_keys = ["observation"]
    return hook(None)["observation"].flatten()[0].item()


@pytest.mark.parametrize("kind", [stacked, lambda: SerialEnv(2, stacked), lambda: EnvCreator(stacked)])
@pytest.mark.parametrize("source_ran", [0, 1])
@pytest.mark.parametrize("target_ran", [0, 1])
def test_it_loads_before_or_after_the_first_evaluation(kind, source_ran, target_ran):
    source, target = recorder(kind(), record_interval=2), recorder(kind(), record_interval=2)
    for hook in [source] * source_ran + [target] * target_ran:
        hook(None)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert [target(None) is None for _ in range(2)] == [bool(source_ran), not source_ran]


def cartpole_recorder():
    env = DMControlEnv("cartpole", "swingup")
    env.set_seed(0)
    return recorder(TransformedEnv(env), record_frames=1, log_keys=["position"])


@pytest.mark.fixes("recorder.state")
def test_a_resumed_recorder_goes_on_to_the_next_episode():
    source, target = cartpole_recorder(), cartpole_recorder()
    source(None)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert torch.equal(target(None)["position"], source(None)["position"])


@given(st.lists(st.sampled_from(["evaluate", "resume"]), max_size=5))
def test_resuming_at_any_point_changes_no_evaluation(steps):
    unbroken, resumed = cartpole_recorder(), cartpole_recorder()
    for step in [*steps, "evaluate"]:
        if step == "evaluate":
            assert torch.equal(resumed(None)["position"], unbroken(None)["position"])
        else:
            state, resumed = resumed.state_dict(), cartpole_recorder()
            resumed.load_state_dict(state)


@pytest.mark.fixes("recorder.state")
def test_statistics_inside_transformed_workers_are_saved():
    source, target = (recorder(TransformedEnv(SerialEnv(1, lambda x=x: shifted(x)))) for x in (100.0, 0.0))
    target.load_state_dict(source.state_dict())
    assert first_observation(target) == 101


def test_stock_and_the_plugin_load_each_others_state():
    ours = through_a_file(recorder(shifted(100.0)).state_dict())
    with stock_torchrl():
        hook = recorder(shifted())
        hook.load_state_dict(ours)
        theirs = hook.state_dict()
    hook = recorder(shifted())
    hook.load_state_dict(theirs)
    assert first_observation(hook) == 101


def test_the_state_of_a_single_env_loads_into_a_batch_with_a_warning():
    hook = recorder(SerialEnv(2, shifted))
    with pytest.warns(UserWarning, match="does not fit this env"):
        hook.load_state_dict(recorder(shifted(100.0)).state_dict())
    assert first_observation(hook) == 101


@pytest.mark.filterwarnings("ignore:The evaluation env is not")
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("_count"), "lacks '_count'"),
        (lambda state: state["recorder_state_dict"].update(stray=torch.ones(1)), "stray"),
        (lambda state: state["devicefix"].update(version=99), "format version 99"),
        (lambda state: state["devicefix"].update(data=state["devicefix"]["data"][:-9]), "truncated or damaged"),
    ],
)
def test_a_failed_load_changes_nothing(parallel, damage, message):
    source = recorder(shifted(100.0))
    source(None)
    state = copy.deepcopy(source.state_dict())
    damage(state)
    env = ParallelEnv(1, shifted, mp_start_method="fork") if parallel else shifted()
    hook = recorder(env, record_interval=2)
    with pytest.raises((KeyError, ValueError, RuntimeError), match=message):
        hook.load_state_dict(state)
    assert first_observation(hook) == 1
    env.close()


@pytest.mark.parametrize("kind", ["env", "collector"])
def test_statistics_are_copied_before_each_evaluation(kind):
    training, evaluation = (transformed(VecNormV2(["observation"])) for _ in range(2))
    source = training if kind == "env" else Collector(training, make_policy(), frames_per_batch=2)
    hook = recorder(evaluation, statistics_from=source)
    for _ in range(2):
        training.rollout(4)
        before = copy.deepcopy(training.state_dict())
        hook(None)
        torch.testing.assert_close(evaluation.state_dict(), before, rtol=0, atol=0)
        torch.testing.assert_close(training.state_dict(), before, rtol=0, atol=0)

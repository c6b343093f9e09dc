"""VecNorm and VecNormV2: what is shared stays shared, and nothing else is."""

import contextlib

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import EnvCreator, ParallelEnv, SerialEnv, VecNorm, VecNormV2

from tests.envs.transforms.envs import assert_same, snapshot, tensors, ticker, used
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.transforms import vecnorm

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Support of VecNormV2", "ignore:VecNorm wasn't")
KEYS = ["observation", "reward"]
both = pytest.mark.parametrize("cls", [VecNorm, VecNormV2])


def count(state):
    return next(int(value.round()) for path, value in tensors(state).items() if "count" in path and "obs" in path)


@both
@pytest.mark.parametrize("batch", [(), (2,)])
def test_results_equal_stock(cls, batch):
    def run():
        source, target = (used(ticker(cls(KEYS), batch=batch), steps) for steps in (5, 2))
        shared = SerialEnv(2, EnvCreator(lambda: ticker(cls(KEYS))))
        target.load_state_dict(source.state_dict())
        return [env.rollout(5)["observation"] for env in (target, shared)], snapshot(target)

    with stock_torchrl():
        expected = run()
    assert_same(run(), expected)


@pytest.mark.parametrize(
    ("cls", "swap"),
    [(cls, contextlib.nullcontext) for cls in (VecNorm, VecNormV2)]
    + [(cls, stock_torchrl) for cls in (vecnorm.VecNorm, vecnorm.VecNormV2)],
)
def test_the_envs_of_a_creator_share_even_after_a_load(cls, swap):
    with swap():
        creator = EnvCreator(lambda: ticker(cls(KEYS)))
        first, second = creator(), creator()
        first.load_state_dict(used(ticker(cls(KEYS)), 9).state_dict())
        used(first, 4)
        assert count(second.state_dict()) == count(creator.state_dict()) == 10 + 5


@both
def test_a_creators_env_goes_on_sharing_after_a_move(cls, accelerator):
    creator = EnvCreator(lambda: ticker(cls(KEYS)))
    used(creator().to(accelerator), 4)
    assert count(creator.state_dict()) == 2 + 5


@both
def test_a_creator_can_be_told_not_to_share(cls):
    creator = EnvCreator(lambda: ticker(cls(KEYS)), share_memory=False)
    idle = creator()
    used(creator())
    assert count(idle.state_dict()) == 2


def with_shared_statistics(cls):
    norm = used(ticker(cls(KEYS))).transform
    if cls is VecNorm:
        shared = norm._td.share_memory_()
        return lambda **kwargs: ticker(VecNorm(KEYS, shared_td=shared), **kwargs)
    shared = TensorDict(loc=norm._loc, var=norm._var, count=norm._count).share_memory_()
    return lambda **kwargs: ticker(VecNormV2(KEYS, shared_data=shared), **kwargs)


@both
def test_shared_statistics_stay_on_the_host_and_serve_an_env_on_the_device(cls, accelerator):
    make = with_shared_statistics(cls)
    moved, idle = make().to(accelerator), make()
    assert moved.rollout(3)["observation"].device == accelerator
    assert count(idle.state_dict()) == 5 + 4


@pytest.mark.fixes("transforms.vecnorm", raises=RuntimeError, match="same device")
def test_shared_statistics_serve_data_that_names_no_device(accelerator):
    norm = with_shared_statistics(VecNormV2)().transform
    data = TensorDict(observation=torch.ones(3, device=accelerator), reward=torch.ones(1, device=accelerator))
    assert norm._step(data, data)["observation"].device == accelerator


@pytest.mark.fixes("transforms.vecnorm", raises=(KeyError, RuntimeError, AssertionError))
@pytest.mark.parametrize("source_steps", [False, True])
def test_state_saved_between_the_first_reset_and_the_first_step(source_steps):
    source, target = ticker(VecNorm(KEYS)), ticker(VecNorm(KEYS))
    source.reset(), target.reset()
    used(source if source_steps else target)
    target.load_state_dict(source.state_dict())
    assert_same(snapshot(target), snapshot(source))
    assert used(target).transform.loc["reward"].isfinite().all()


@both
@pytest.mark.filterwarnings("ignore:Querying state_dict")
def test_state_from_before_the_first_step_starts_the_statistics_again(cls):
    target = used(ticker(cls(KEYS)))
    target.load_state_dict(cls(KEYS).state_dict())
    target.base_env.ticks = 0
    assert_same(snapshot(used(target)), snapshot(used(ticker(cls(KEYS)))))


@both
@pytest.mark.parametrize("other", [{"frame": (5,)}, {"key": "other"}])
def test_a_misfit_changes_nothing(cls, other):
    target = used(ticker(cls(KEYS)))
    before = snapshot(target)
    state = used(ticker(cls(["reward", other.get("key", "observation")]), **other), 7).state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch|Cannot load"):
        target.load_state_dict(state)
    assert_same(snapshot(target), before)


@pytest.mark.fixes("transforms.vecnorm", raises=(RuntimeError, AssertionError))
def test_statistics_of_a_batch_load_into_a_single_env():
    source, target = used(ticker(VecNormV2(KEYS), batch=(4,))), ticker(VecNormV2(KEYS))
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(target.transform.loc["observation"], source.transform.loc["observation"].mean(0))


@pytest.mark.fixes("transforms.vecnorm")
def test_vecnorm_is_cast_but_keeps_counting():
    norm = used(ticker(VecNorm(KEYS))).transform.half()
    assert (norm._td["observation_sum"].dtype, norm._td["observation_count"].dtype) == (torch.half, torch.float32)


def test_the_drop_in_makes_the_drop_in_of_the_new_api():
    assert type(vecnorm.VecNorm(KEYS, new_api=True)) is vecnorm.VecNormV2


@pytest.mark.usefixtures("served")
def test_workers_go_on_sharing_after_a_resume():
    creator = EnvCreator(lambda: ticker(VecNormV2(KEYS)))
    parallel, single = ParallelEnv(1, creator), used(ticker(VecNormV2(KEYS)), 9)
    try:
        parallel.load_state_dict(single.state_dict())
        used(parallel, 4)
        assert (count(creator.state_dict()), count(single.state_dict())) == (15, 10)
    finally:
        parallel.close()

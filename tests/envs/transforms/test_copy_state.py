"""copy_env_state, across every way of nesting envs."""

import contextlib
import functools

import pytest
import torch
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    CatFrames,
    Compose,
    EnvCreator,
    ObservationNorm,
    ParallelEnv,
    RewardScaling,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)
from torchrl.envs.transforms import RNDTransform

from tests.envs.transforms.envs import Ticker, assert_same, snapshot, ticker, used
from tests.stock import stock_torchrl
from torchrl_devicefix.evaluation.statistics.copying import copy_env_state
from torchrl_devicefix.testing import no_float64

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Support of VecNormV2", "ignore:VecNorm wasn't")
OBS = ["observation"]


@pytest.fixture(params=[contextlib.nullcontext, stock_torchrl], ids=["swap on", "swap off"])
def either_way(request):
    with request.param():
        yield


def norm(loc=None, **kwargs):
    values = (None, None) if loc is None else (torch.full((3,), float(loc)), torch.ones(3))
    return ObservationNorm(*values, in_keys=OBS, **kwargs)


def normalized(loc, device="cpu"):
    return ticker(norm(loc), CatFrames(2, -1, OBS), device=device)


def offsets(env):
    """The loc that each innermost env's next observation was given."""
    return (env.reset()["observation"][..., -3] % 1).flatten().tolist()


LAYOUTS = {
    "transformed": normalized,
    "inside serial": lambda loc, device: SerialEnv(2, functools.partial(normalized, loc, device)),
    "outside serial": lambda loc, device: TransformedEnv(
        SerialEnv(3, functools.partial(Ticker, device=device)), Compose(StepCounter(), Compose(norm(loc)))
    ),
    "under a wrapper": lambda loc, device: TransformedEnv(normalized(loc, device), StepCounter(), auto_unwrap=False),
    "serial of serial": lambda loc, device: TransformedEnv(
        SerialEnv(2, functools.partial(SerialEnv, 2, functools.partial(normalized, loc, device))), StepCounter()
    ),
}


@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize("target_layout", LAYOUTS)
def test_any_nesting(source_layout, target_layout):
    target = LAYOUTS[target_layout](0, "cpu")
    copy_env_state(LAYOUTS[source_layout](0.5, "cpu"), target)
    assert set(offsets(target)) == {0.5}


@pytest.mark.parametrize("make", [VecNormV2, VecNorm], ids=["v2", "v1"])
@pytest.mark.parametrize("upwards", [True, False])
def test_running_statistics_reach_the_targets_device_and_stay_apart(make, upwards, accelerator, either_way):
    devices = ("cpu", accelerator) if upwards else (accelerator, "cpu")
    source, target = (ticker(make([*OBS, "reward"]), device=device) for device in devices)
    before = snapshot(used(source))
    copy_env_state(source, target)
    assert_same(snapshot(target), before)
    assert used(target).transform.loc["observation"].device == target.device
    assert_same(snapshot(source), before)


def test_frames_and_settings_are_left_alone(either_way):
    source = used(ticker(norm(5), CatFrames(2, -1, OBS), RewardScaling(0.0, 10.0)))
    target = used(ticker(norm(0), CatFrames(2, -1, OBS), RewardScaling(0.0, 1.0)), 2)
    expected = {**snapshot(target), "['transforms.0.loc']": torch.full((3,), 5.0)}
    copy_env_state(source, target)
    assert_same(snapshot(target), expected)


@pytest.mark.parametrize("placeholder", [(None, None), (0.0, 1.0)])
def test_placeholder_statistics_are_replaced(placeholder, accelerator, either_way):
    source = ticker(norm(standard_normal=True))
    source.transform.init_stats(5)
    target = ticker(ObservationNorm(*placeholder, in_keys=OBS), device=accelerator)
    copy_env_state(source, target)
    source.base_env.ticks = 0
    assert_same(target.reset()["observation"], source.reset()["observation"])


@pytest.mark.parametrize("make", [lambda: norm(1), lambda: VecNorm(OBS), lambda: VecNormV2(OBS)])
def test_a_target_made_from_a_clone_is_untied(make, either_way):
    source = used(ticker(make()))
    target = ticker(source.transform.clone())
    copy_env_state(source, target)
    before = snapshot(source)
    used(target)
    for buffer in target.transform.buffers():
        buffer.zero_()
    assert_same(snapshot(source), before)


def test_twins_are_matched_in_order_and_by_their_outputs():
    source = ticker(norm(1), norm(2), norm(3, out_keys=["other"]))
    target = ticker(norm(0, out_keys=["other"]), StepCounter(), norm(0), norm(0))
    copy_env_state(source, target)
    assert [target.transform[i].loc[0].item() for i in (0, 2, 3)] == [3, 1, 2]


def test_equally_many_workers_are_paired():
    def batch(*locs):
        return SerialEnv(len(locs), [functools.partial(normalized, loc) for loc in locs])

    pair, three = batch(0, 0), batch(0, 0, 0)
    copy_env_state(batch(0.25, 0.5), pair)
    copy_env_state(batch(0.25, 0.5), three)
    assert offsets(pair) == [0.25, 0.5]
    assert len(set(offsets(three))) == 1 and 0.25 < offsets(three)[0] < 0.5


def test_statistics_kept_for_each_env_are_pooled():
    source, target = used(ticker(VecNormV2(OBS), batch=(4,))), ticker(VecNormV2(OBS))
    copy_env_state(source, target)
    torch.testing.assert_close(target.transform.loc["observation"], source.transform.loc["observation"].mean(0))
    wide = ticker(VecNormV2(OBS), batch=(2,))
    copy_env_state(target, wide)
    assert_same(wide.transform.loc["observation"], target.transform.loc["observation"].expand(2, 3))
    assert used(wide).rollout(2).shape == (2, 2)


def test_another_decay_gives_the_same_mean_and_scale():
    source, target = used(ticker(VecNormV2(OBS, decay=0.9))), ticker(VecNormV2(OBS, decay=0.99))
    copy_env_state(source, target)
    for name in ("loc", "scale"):
        torch.testing.assert_close(*(getattr(env.transform, name)["observation"] for env in (source, target)))


@pytest.mark.parametrize("make", [VecNorm, VecNormV2])
def test_reward_statistics_need_no_counterpart(make):
    source = used(ticker(make([*OBS, "reward"]), ObservationNorm(0.0, 2.0, ["reward"])))
    target = ticker(make(OBS).freeze())
    copy_env_state(source, target)
    assert_same(used(target).transform.loc["observation"], source.transform[0].loc["observation"])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (lambda: ticker(norm(1), VecNormV2(OBS)), lambda: ticker(norm(0)), r"source's VecNormV2\(keys=\['observation"),
        (lambda: ticker(norm(1)), lambda: ticker(norm(0), VecNormV2(OBS)), "target's VecNormV2"),
        (lambda: ticker(norm(1)), Ticker, "source's ObservationNorm"),
    ],
)
def test_a_transform_without_a_match_is_named(source, target, message):
    source, target = source(), target()
    before = snapshot(target)
    with pytest.raises(ValueError, match=message):
        copy_env_state(source, target)
    assert_same(snapshot(target), before)
    with pytest.warns(UserWarning, match=message):
        copy_env_state(source, target, strict=False)
    assert set(offsets(target)) == {0} or target.transform[0].loc[0] == 1


def test_statistics_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"VecNormV2.*\(3,\) do not fit values of shape \(5,\)"):
        copy_env_state(ticker(VecNormV2(OBS)), ticker(VecNormV2(OBS), frame=(5,)), strict=False)
    source = ticker(norm())
    source.transform.init_stats(6)
    with pytest.raises(ValueError, match=r"loc has the shape \(3,\) in the source, \(5,\) in the target"):
        copy_env_state(source, ticker(norm(), frame=(5,)))


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize("make", [norm, lambda: VecNormV2(OBS)])
def test_float64_statistics_reach_a_device_without_float64(make, load, sim):
    source = ticker(make(), dtype=torch.float64)
    if isinstance(source.transform, ObservationNorm):
        source.transform.init_stats(6)
    used(source)
    with no_float64():
        target = ticker(make(), device=sim)
        if load:
            target.load_state_dict(source.state_dict())
        else:
            copy_env_state(source, target)
        assert target.rollout(2)["observation"].dtype == torch.float32


def test_a_loc_for_each_env_does_not_go_into_a_single_env():
    source = ticker(norm(), batch=(3,))
    source.transform.init_stats(6, reduce_dim=1)
    with pytest.raises(ValueError, match=r"a loc for each env of a batch of \(3,\)"):
        copy_env_state(source, ticker(norm()))
    copy_env_state(source, ticker(norm(), batch=(3,)))
    copy_env_state(ticker(norm(1), batch=(3,)), ticker(norm()))


def test_two_nested_envs_without_statistics():
    def make(*locs):
        return TransformedEnv(ticker(norm(locs[0])), norm(locs[1]), auto_unwrap=False)

    target = make(None, None)
    copy_env_state(make(0.25, 0.5), target)
    assert offsets(target) == [0.75]


def test_a_source_without_statistics_is_reported():
    target = ticker(norm(2))
    with pytest.warns(UserWarning, match="has no statistics yet"):
        copy_env_state(ticker(norm()), target)
    assert target.transform.loc[0] == 2


def test_wrong_arguments():
    with pytest.raises(TypeError, match="source must be"):
        copy_env_state(ticker, Ticker())
    with pytest.raises(TypeError, match="target must be"):
        copy_env_state(Ticker(), EnvCreator(Ticker))


class Peak(Transform):
    def __init__(self):
        super().__init__(OBS, OBS)
        self.register_buffer("peak", torch.nn.UninitializedBuffer())
        self.register_buffer("last", torch.zeros(3), persistent=False)

    def _apply_transform(self, value):
        self.peak, self.last = value.clone(), value.clone()
        return value


def test_a_users_transform_and_rnd(accelerator, either_way):
    def make(device):
        return ticker(Peak(), RNDTransform(torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)), device=device)

    source, target = used(make("cpu").train()), make(accelerator)
    copy_env_state(source, target)
    assert_same(snapshot(target), snapshot(source))
    assert {buffer.device for buffer in target.transform.buffers()} == {accelerator}
    assert not target.transform[0].last.any()


@pytest.mark.parametrize("make", [VecNorm, VecNormV2])
def test_from_an_env_creator(make, either_way):
    creator = EnvCreator(lambda: ticker(make(OBS), start=int(torch.randint(100, ()))))
    worker, target = used(creator()), creator()
    before, random_state = snapshot(worker), torch.get_rng_state()
    copy_env_state(creator, target)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same(snapshot(target), before)
    used(target)
    assert_same(snapshot(worker), before)


def test_a_collector_goes_on_as_if_nothing_had_happened():
    def batches(copying):
        torch.manual_seed(0)
        collector = Collector(ticker(VecNormV2(OBS), CatFrames(2, -1, OBS)), frames_per_batch=3, total_frames=9)
        target, collected = ticker(VecNormV2(OBS)), []
        for batch in collector:
            collected.append(batch.select("observation", "action").clone().to_dict())
            if copying:
                copy_env_state(collector, target)
                assert_same(target.transform.loc["observation"], collector.env.transform[0].loc["observation"])
        return collected

    assert_same(batches(True), batches(False))


def running():
    return ticker(VecNormV2(OBS))


def test_a_collector_that_runs_in_a_thread():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    collector = Collector(SerialEnv(2, running), frames_per_batch=4, replay_buffer=buffer)
    target, counts = running(), []
    collector.start()
    try:
        for _ in range(3):
            copy_env_state(collector, target)
            counts.append(target.transform._count["observation"].item())
    finally:
        collector.async_shutdown()
    assert counts[0] < counts[1] < counts[2]


@pytest.mark.usefixtures("forked")
def test_between_processes():
    """A running asynchronous collector is read and loses no worker, and a ParallelEnv is written and read."""
    collector = MultiAsyncCollector([running] * 2, frames_per_batch=5, total_frames=1000)
    parallel, single = ParallelEnv(1, running), running()
    try:
        batches = iter(collector)
        for _ in range(3):
            next(batches)
            copy_env_state(collector, parallel)
            copy_env_state(collector, parallel)
        copy_env_state(parallel, single)
        count = single.transform._count["observation"].item()
        assert count > 5
        parallel.rollout(2)
        assert single.transform._count["observation"] == count
        assert parallel.state_dict()["worker0"]["_extra_state"]["count.-|-.observation"] == count + 3
        seen = set()
        while len(seen) < 2:
            seen.update(next(batches)["collector", "traj_ids"].tolist())
    finally:
        collector.shutdown()
        parallel.close(raise_if_closed=False)

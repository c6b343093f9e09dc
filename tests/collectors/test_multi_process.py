import contextlib
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import AsyncCollector, MultiAsyncCollector, MultiSyncCollector, _multi_async
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer
from torchrl.modules import MLP, Actor
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

from tests.collectors.builders import (
    HiddenDrift,
    assert_same,
    counted,
    gaussian_policy,
    linear_policy,
    policy_with_a_fixed_scale,
    stacked,
    through_a_file,
)
from tests.collectors.test_resume import take
from tests.collectors.test_weights import constant_policy
from tests.stock import stock_torchrl
from torchrl_devicefix.state import envelope
from torchrl_devicefix.testing import late_copies

pytestmark = [pytest.mark.usefixtures("forked"), pytest.mark.filterwarnings("ignore")]
# Workers take trajectory ids from one pool, in the order in which they happen to ask.
IDS = [("collector", "traj_ids")]


@contextlib.contextmanager
def running(kind, make_env, policy, seed=0, **options):
    envs = make_env if issubclass(kind, AsyncCollector) else [make_env] * 2
    collector = kind(envs, policy, **{"frames_per_batch": 8, **options})
    try:
        if seed is not None:
            collector.set_seed(seed)
        yield collector
    finally:
        collector.shutdown()


def collected(kind, home="cpu", **options):
    torch.manual_seed(0)
    with running(kind, counted, linear_policy().to(home), init_random_frames=8, **options) as collector:
        return take(collector)


@pytest.mark.parametrize("kind", [MultiSyncCollector, AsyncCollector])
def test_any_placement_gives_the_cpu_runs_data(sim, served, kind):
    with stock_torchrl():
        expected = collected(kind)
    for options, store in [
        ({"device": sim}, sim),
        ({"home": sim}, "cpu"),
        ({"env_device": sim, "storing_device": sim, "use_buffers": False}, sim),
    ]:
        with late_copies():
            got = collected(kind, **options)
        assert_same(got, expected, ignore=IDS)
        assert {batch["action"].device for batch in got} == {torch.device(store)}


@pytest.mark.fixes("collectors.workers", raises=RuntimeError, match="Non supported device")
@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_postproc_runs_on_the_storing_device(sim, kind):
    def postproc(batch):
        return batch.set("doubled", batch["action"] * torch.tensor([2.0], device=sim))

    assert collected(kind, storing_device=sim, postproc=postproc)[1]["doubled"].device == sim


@pytest.mark.parametrize("to_the_host", [False, True])
def test_a_workers_policy_takes_its_bounds_along(sim, served, to_the_host):
    home, there = (sim, "cpu") if to_the_host else ("cpu", sim)
    with running(MultiSyncCollector, counted, policy_with_a_fixed_scale().to(home), policy_device=there) as collector:
        assert next(iter(collector))["action"].isfinite().all()


def test_a_policy_reaches_workers_that_cannot_share_its_devices_memory(sim, served, monkeypatch):
    share = ForkingPickler._extra_reducers[torch.Tensor]

    def refuse(tensor):  # as MPS and XPU do
        assert tensor.device != sim, "a device tensor was sent to a worker"
        return share(tensor)

    monkeypatch.setitem(ForkingPickler._extra_reducers, torch.Tensor, refuse)
    policy = gaussian_policy(spec=Bounded(-1, 1, (1,)), distribution_kwargs={"high": torch.ones(1)}).to(sim)
    with running(MultiSyncCollector, counted, policy) as collector:
        assert next(iter(collector))["action"].isfinite().all()
    assert policy[-1].distribution_kwargs["high"].device == policy[-1].spec["action"].device == sim


@pytest.mark.fixes("collectors.workers", raises=RuntimeError, match="same device|failed with operation")
def test_an_empty_replay_buffer_is_laid_out_with_a_policy_on_an_accelerator(sim, served):
    buffer = ReplayBuffer(storage=LazyTensorStorage(16))
    with running(MultiSyncCollector, counted, gaussian_policy().to(sim), replay_buffer=buffer) as collector:
        next(iter(collector))
    assert len(buffer) == 8 and (buffer[:]["scale"] > 0).all()


def test_weights_reach_workers_on_an_accelerator(sim, served):
    policy = constant_policy(0.0, sim)
    with running(MultiSyncCollector, counted, policy) as collector, late_copies():
        batches = iter(collector)
        forms = [lambda p: p, lambda p: p.state_dict(), TensorDict.from_module]
        for value, form in zip((0.25, 0.5, 0.75), forms, strict=True):
            collector.update_policy_weights_(form(constant_policy(value, sim)))
            assert (next(batches)["action"] == value).all()
        torch.nn.init.constant_(policy.module.bias, 1.0)
        state = collector.state_dict()
        torch.nn.init.constant_(policy.module.bias, 0.0)
        collector.load_state_dict(state)  # the workers get 0.75 back, and the user's policy 1
        assert (next(batches)["action"] == 0.75).all()
        collector.update_policy_weights_()
        assert (next(batches)["action"] == 1).all()


def actions_after(update, scheme):
    """Each worker's action, from policies that start at zero."""
    factories = [lambda: constant_policy(0.0) for _ in range(2)]
    options = {"policy_factory": factories, "weight_sync_schemes": {"policy": scheme}}
    with running(MultiSyncCollector, counted, None, **options) as collector:
        batches = iter(collector)
        next(batches)
        update(collector.update_policy_weights_)
        return next(batches)["action"][:, 0, 0].tolist()


@pytest.mark.fixes("collectors.weights")
def test_worker_ids_spare_the_other_workers(accelerator):
    scheme, policy = SharedMemWeightSyncScheme(per_worker_weights=True), constant_policy(0.5, accelerator)
    assert actions_after(lambda update: update(policy, worker_ids=1), scheme) == [0, 0.5]


@pytest.mark.fixes("collectors.weights", raises=RuntimeError, match="failed on the receiver side")
@pytest.mark.parametrize("strategy", ["tensordict", "state_dict"])
def test_weights_by_worker_go_through_queues(strategy):
    weights = {0: constant_policy(0.25).state_dict(), 1: constant_policy(0.5)}
    assert actions_after(lambda update: update(weights), MultiProcessWeightSyncScheme(strategy)) == [0.25, 0.5]


@pytest.mark.parametrize(
    ("make_env", "make_policy"),
    [(stacked, lambda: gaussian_policy(4)), (counted, lambda: None)],
    ids=["policy", "none"],
)
def test_a_resumed_synchronous_collector_is_the_same_run(make_env, make_policy):
    with running(MultiSyncCollector, make_env, make_policy()) as first:
        batches = iter(first)
        take(batches)
        state, expected = through_a_file(first.state_dict()), take(batches, 3)
    with running(MultiSyncCollector, make_env, make_policy(), seed=None) as resumed:
        resumed.load_state_dict(state)
        assert_same(take(resumed, 3), expected, ignore=IDS)
        assert resumed.stats()["frames"] == 40


def test_trajectories_that_the_main_process_holds_are_resumed_whole():
    options = {"trajs_per_batch": 1, "traj_format": "cat", "frames_per_batch": 4}
    with running(MultiSyncCollector, counted, None, **options) as first:
        take(first)
        state = through_a_file(first.state_dict())
    with running(MultiSyncCollector, counted, None, seed=None, **options) as resumed:
        resumed.load_state_dict(state)
        for trajectory in take(resumed, 4):
            assert trajectory["step_count"].flatten().tolist() == list(range(len(trajectory)))


@pytest.mark.fixes("collectors.resume_workers", raises=(EOFError, ConnectionError, RuntimeError))
def test_a_state_that_does_not_fit_leaves_the_workers_running():
    with running(MultiSyncCollector, stacked, linear_policy(4)) as collector:
        batches = iter(collector)
        last = next(batches)["next"][:, -1]
        state = collector.state_dict()
        state["worker1"]["policy_state_dict"]["module.weight"] = torch.ones(3, 3)
        state["worker0"]["frames"] = state["frames"] = 800
        with pytest.raises(ValueError, match=r"Worker 1 of(.|\n)*size mismatch"):
            collector.load_state_dict(state)
        with pytest.raises(KeyError, match="lacks 'worker1'"):
            collector.load_state_dict({key: value for key, value in state.items() if key != "worker1"})
        with pytest.raises(ValueError, match="more workers"):
            collector.load_state_dict({**state, "worker2": state["worker0"]})
        damaged = {**collector.state_dict(), "frames": 800, "collector_progress_coordinator": 3}
        damaged["worker0"]["frames"] = 800
        with pytest.raises(AttributeError):
            collector.load_state_dict(damaged)
        going_on = ~last["done"].flatten()
        assert torch.equal(next(batches)["observation"][going_on, 0], last["observation"][going_on])
        assert collector.stats("both")["worker_0/frames"] == 8 and collector.stats()["frames"] == 16


def test_the_state_of_another_policy_leaves_the_weights_that_the_workers_share():
    def wide_policy(last):  # wide, so that the workers' loads would overlap
        return Actor(MLP(2, 1, num_cells=[1500, 1500, last]))

    with running(MultiSyncCollector, counted, wide_policy(3)) as other:
        state = other.state_dict()
    policy = wide_policy(4)
    before = TensorDict.from_module(policy).data.clone()
    with running(MultiSyncCollector, counted, policy) as collector:
        for _ in range(4):
            with pytest.raises(ValueError, match="size mismatch"):
                collector.load_state_dict(state)
    assert (TensorDict.from_module(policy).data == before).all()


def test_weights_that_fit_the_workers_but_not_the_main_process_load_nowhere():
    policy = constant_policy(0.25)
    with running(MultiSyncCollector, counted, constant_policy(0.5)) as other:
        state = other.state_dict()
    record = envelope.read_record(state, "collector")
    record["original_policy"] = {**constant_policy(0.5).state_dict(), "stray": torch.zeros(1)}
    state[envelope.KEY] = envelope.seal(record)
    with running(MultiSyncCollector, counted, policy) as collector:
        with pytest.raises(RuntimeError, match="stray"):
            collector.load_state_dict(state)
        assert (next(iter(collector))["action"] == 0.25).all()


def test_one_workers_bad_state_ends_no_episode_that_could_not_be_restored():
    def run(with_a_failed_load):
        torch.manual_seed(0)
        with running(MultiSyncCollector, lambda: stacked(HiddenDrift()), gaussian_policy(4)) as collector:
            batches = iter(collector)
            state = collector.state_dict()
            next(batches)
            if with_a_failed_load:
                state["worker1"]["policy_state_dict"].popitem()
                with pytest.raises(ValueError, match="Worker 1 of"):
                    collector.load_state_dict(state)
            return take(batches)

    assert_same(run(True), run(False), ignore=IDS)


@pytest.mark.fixes("collectors.resume_workers", raises=RuntimeError, match="Failed to gather")
def test_an_asynchronous_collector_goes_on_after_a_save_and_a_load(monkeypatch, request):
    monkeypatch.setattr(_multi_async, "_MAX_IDLE_COUNT", 1 if request.node.get_closest_marker("on_stock") else 30)
    with running(AsyncCollector, counted, linear_policy(), frames_per_batch=40) as collector:
        batches = iter(collector)
        next(batches)
        state = collector.state_dict()
        take(batches)
        collector.load_state_dict(state)
        take(batches)
        assert collector.stats()["frames"] == 120


def test_a_paused_collector_can_be_saved():
    buffer = ReplayBuffer(storage=LazyTensorStorage(64))
    with running(MultiSyncCollector, counted, linear_policy(), replay_buffer=buffer) as collector:
        collector.start()
        with collector.pause():
            state = through_a_file(collector.state_dict())
            collector.load_state_dict(state)
        assert collector.stats()["workers_alive"] == 2
    assert {"worker0", "worker1", "traj_pool", "frames"} <= state.keys() and "devicefix" in state["worker1"]

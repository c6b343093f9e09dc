from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector, _single
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer
from torchrl.envs import InitTracker, SerialEnv, TransformedEnv
from torchrl.modules import GRUModule, OrnsteinUhlenbeckProcessModule

from tests.collectors.builders import Drift, assert_same, collector_of, counted, gaussian_policy, linear_policy
from tests.stock import stock_torchrl
from torchrl_devicefix.devices.step_mover import StepMover
from torchrl_devicefix.diagnostics import count_transfers

OPTIONS = [
    {},
    {"use_buffers": False},
    {"init_random_frames": 8},
    {"reset_at_each_iter": True},
    {"set_truncated": True},
    {"compact_obs": True},
    {"track_traj_ids": False},
    {"device": "cpu"},
    {"policy_device": "cpu"},
    {"split_trajs": True},
    {"trajs_per_batch": 2, "traj_format": "cat"},
    {"track_policy_version": False, "return_same_td": True, "storing_device": "cpu"},
]


def outcome(make_env, make_policy, **options):
    torch.manual_seed(0)
    collector = collector_of(make_env(), make_policy(), total_frames=24, **options)
    batches = [batch.clone() for batch in collector if batch is not None]
    return batches, collector.stats(), torch.rand(1).item()


@pytest.mark.filterwarnings("ignore:split_trajs")
@pytest.mark.parametrize("make_env", [counted, lambda: SerialEnv(2, counted)], ids=["single", "serial"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_results_and_random_numbers_are_stocks(make_env, options):
    with stock_torchrl():
        expected, *expected_rest = outcome(make_env, gaussian_policy, **options)
    got, *rest = outcome(make_env, gaussian_policy, **options)
    assert_same(got, expected)
    assert rest == expected_rest
    assert [batch.device for batch in got] == [batch.device for batch in expected]


def test_a_replay_buffer_gets_stocks_data():
    def stored():
        buffer = ReplayBuffer(storage=LazyTensorStorage(24))
        outcome(counted, linear_policy, replay_buffer=buffer, init_random_frames=8)
        return [buffer[:]]

    with stock_torchrl():
        expected = stored()
    assert_same(stored(), expected)


def test_a_policy_with_memory_works_across_devices(sim):
    def run(**devices):
        torch.manual_seed(0)
        memory = GRUModule(2, 3, in_keys=["observation", "hidden"], out_keys=["features", ("next", "hidden")])
        env = TransformedEnv(Drift(), InitTracker()).append_transform(memory.make_tensordict_primer())
        noise = OrnsteinUhlenbeckProcessModule(Bounded(-1, 1, (1,)))
        policy = TensorDictSequential(memory, linear_policy(3, in_keys=["features"]), noise)
        return list(collector_of(env, policy, total_frames=16, **devices))

    with stock_torchrl():
        expected = run()
    assert_same(run(policy_device=sim, storing_device="cpu"), expected)


@pytest.mark.fixes("collectors.fast_rollout")
def test_trajectory_ids_are_looked_at_only_when_an_episode_ends():
    collector = collector_of(counted(), linear_policy(), frames_per_batch=20)
    with mock.patch.object(_single, "_aggregate_end_of_traj", wraps=_single._aggregate_end_of_traj) as looks:
        batch = next(iter(collector))
    assert looks.call_count == batch["next", "done"].sum() > 0


def test_a_step_costs_one_copy_each_way_and_one_wait(accelerator):
    policy = TensorDictSequential(linear_policy(), linear_policy(out_keys=["value"])).to(accelerator)
    collector = collector_of(counted(), policy, storing_device="cpu", frames_per_batch=20)
    with count_transfers() as counted_transfers:
        next(iter(collector))
    assert counted_transfers.downloads == 20
    assert counted_transfers.uploads == 20
    assert counted_transfers.waits <= 20


def test_a_subclass_that_tracks_trajectories_itself_is_asked_at_every_step():
    class Own(Collector):
        calls = 0

        def _update_traj_ids(self, env_output):
            self.calls += 1

    collector = collector_of(counted(), kind=Own)
    next(iter(collector))
    assert collector.calls == 8


def test_packed_copies_keep_every_kind_of_entry(accelerator):
    data = TensorDict(
        flag=torch.tensor([True, False, True]),
        number=torch.tensor(7),
        strided=torch.arange(12.0).view(3, 4).t()[::2],
        empty=torch.zeros(0, 2),
        large=torch.rand(300_000),
        nested={"half": torch.rand(3).half(), "nothing": {}},
    )
    there = StepMover().move(data, accelerator)
    assert {value.device for value in there.values(True, True)} == {accelerator}
    assert_same([StepMover().move(there, torch.device("cpu"))], [data])
    assert StepMover().move(data.set("text", "kept"), accelerator)["text"] == "kept"

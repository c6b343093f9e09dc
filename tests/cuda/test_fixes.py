"""The plugin under CUDA's rules."""

import copy
import functools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules, objectives
from torchrl.checkpoint import Checkpoint, GlobalRNGState
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.trainers import Trainer

from torchrl_devicefix.state.streams import process_state_kept


class Recurrent(nn.GRU):
    def forward(self, observation):
        self.flatten_parameters()
        return super().forward(observation)[0]


def ddpg_losses(device, trunk):
    torch.manual_seed(0)
    flags = torch.zeros(2, 3, 1, dtype=torch.bool)
    step = {"observation": torch.randn(2, 3, 3), "is_init": flags}
    following = {**step, "reward": torch.randn(2, 3, 1), "done": flags, "terminated": flags}
    batch = TensorDict({**step, "action": torch.randn(2, 3, 1), "next": following}, [2, 3]).to(device)
    shared = trunk().to(device)
    actor = TensorDictSequential(shared, TensorDictModule(nn.Linear(4, 1), ["features"], ["action"]))
    critic = TensorDictSequential(shared, modules.ValueOperator(modules.MLP(5, 1, depth=0), ["features", "action"]))
    loss = objectives.DDPGLoss(actor.to(device), critic.to(device))
    optimizer, updater, values = torch.optim.SGD(loss.parameters(), 0.3), objectives.SoftUpdate(loss, tau=0.5), []
    for _ in range(4):
        with modules.set_recurrent_mode(True):
            terms = loss(batch.clone()).select("loss_actor", "loss_value")
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
        updater.step()
        values += [term.item() for term in terms.values()]
    return values


TRUNKS = {
    "LSTMModule": lambda: modules.LSTMModule(3, 4, in_key="observation", out_key="features"),
    "own GRU": lambda: TensorDictModule(Recurrent(3, 4, batch_first=True), ["observation"], ["features"]),
}


@pytest.mark.fixes("losses.recurrent")
@pytest.mark.parametrize("trunk", TRUNKS)
def test_a_shared_recurrent_trunk_trains_as_on_the_cpu(trunk):
    assert ddpg_losses("cuda", TRUNKS[trunk]) == pytest.approx(ddpg_losses("cpu", TRUNKS[trunk]), abs=2e-3)


def test_cat_frames_in_a_graph_follows_eager_steps_and_loads():
    def stacks(wrap):
        frames = envs.CatFrames(3, dim=-1, in_keys=["frame"], out_keys=["stack"], reset_key="_reset").cuda()
        frames._reset(TensorDict(device="cuda"), TensorDict(frame=torch.zeros(1), device="cuda"))

        def eager(frame):
            return frames._step(None, TensorDict(frame=frame, device="cuda"))["stack"]

        step, values = wrap(eager), torch.arange(1.0, 10, device="cuda")[:, None]
        seen = [step(value).tolist() for value in values[:5]]
        state = copy.deepcopy(frames).state_dict()
        seen += [eager(values[5]).tolist(), step(values[6]).tolist()]
        frames.load_state_dict(state)
        return [*seen, step(values[7]).tolist()]

    assert stacks(CudaGraphModule) == stacks(lambda step: step)


def test_time_max_pool_loads_in_place():
    env = envs.GymEnv("Pendulum-v1", device="cuda").append_transform(envs.TimeMaxPool(["observation"], T=3))
    env.rollout(2)
    state, (buffer,) = copy.deepcopy(env.state_dict()), env.buffers()
    saved = buffer.clone()
    env.rollout(2)
    env.load_state_dict(state)
    assert torch.equal(buffer, saved)


def test_each_replay_anneals():
    greedy = modules.EGreedyModule(data.Categorical(2), eps_init=1.0, eps_end=0.0, annealing_num_steps=20).cuda()
    update = CudaGraphModule(lambda value: (greedy.step(), value + 1)[1])
    for _ in range(9):
        update(torch.zeros(1, device="cuda"))
    greedy.step()
    assert greedy.eps.item() == pytest.approx(0.5, abs=1e-5)


def test_a_resumed_collector_draws_alike_on_a_device_that_nothing_names():
    def policy(step):
        return step.set("action", torch.rand(1, device="cuda").cpu().double())

    collector = Collector(envs.DMControlEnv("cartpole", "swingup"), policy, frames_per_batch=2, trust_policy=True)
    batches = iter(collector)
    next(batches)
    state, expected = copy.deepcopy(collector.state_dict()), next(batches)["action"]
    collector.load_state_dict(state)
    assert torch.equal(next(batches)["action"], expected)


def test_a_stream_is_kept_without_its_device_being_named():
    before = torch.cuda.get_rng_state()
    with process_state_kept():
        torch.rand(1, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.fixes("trainers.from_accelerator")
def test_loaded_streams_outlast_a_queued_seed(posed, monkeypatch):
    torch.rand(1, device="cuda")
    state, expected = GlobalRNGState().state_dict(), torch.rand(3, device="cuda").tolist()
    monkeypatch.setattr(torch.cuda, "_initialized", False)  # as in a new process
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    torch.manual_seed(0)
    GlobalRNGState().load_state_dict(state)
    assert torch.rand(3, device="cuda").tolist() == expected


@pytest.mark.fixes("trainers.from_accelerator", match="capturable")
def test_a_capturable_optimizer_goes_on_on_the_cpu(tmp_path):
    def stepped(layer, optimizer):
        optimizer.zero_grad()
        layer(layer.weight.new_ones(1)).backward()
        optimizer.step()
        return layer.weight.item()

    layers = [nn.Linear(1, 1).cuda(), nn.Linear(1, 1)]
    source, target = ((one, torch.optim.Adam(one.parameters(), 0.1, capturable=one.weight.is_cuda)) for one in layers)
    stepped(*source)
    Checkpoint(model=source[0], optimizer=source[1]).save(tmp_path / "run")
    Checkpoint(model=target[0], optimizer=target[1]).load(tmp_path / "run", map_location="cpu")
    assert stepped(*target) == pytest.approx(stepped(*source), abs=1e-5)


@pytest.mark.fixes("trainers.from_accelerator", match="capturable")
def test_a_trainer_with_a_capturable_optimizer_goes_on_on_the_cpu():
    def make(device):
        env = envs.GymEnv("CartPole-v1", device=device)
        actor = modules.QValueActor(nn.Linear(4, 2, device=device), spec=env.action_spec)
        loss = objectives.DQNLoss(actor, action_space="one-hot", delay_value=False)
        return Trainer(
            collector=Collector(env, actor, frames_per_batch=4, total_frames=16),
            total_frames=16,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters(), capturable=device == "cuda"),
            progress_bar=False,
        )

    source, target = make("cuda"), make("cpu")
    source.optim_steps(next(iter(source.collector)))
    target.load_state_dict(source.state_dict())
    target.optim_steps(next(iter(target.collector)))
    assert [int(state["step"]) for state in target.optimizer.state.values()] == [2, 2]


def test_a_recurrent_layer_outside_any_loss_is_flattened_as_on_stock():
    layer = nn.GRU(2, 2).cuda()
    state = {name: weight.clone() for name, weight in layer.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    layer.flatten_parameters()
    assert layer.weight_ih_l0.data_ptr() != state["weight_ih_l0"].data_ptr()


@pytest.mark.fixes("modules.generator")
@pytest.mark.parametrize("log_prob", [False, True])
@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda:0", "cpu")])
def test_a_generator_decides_the_samples_on_another_device(home, device, log_prob):
    generator = torch.Generator(home)
    actor = modules.ProbabilisticActor(
        TensorDictModule(modules.NormalParamExtractor(), ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        default_interaction_type=envs.ExplorationType.RANDOM,
        return_log_prob=log_prob,
        generator=generator,
    ).to(device)

    def actions(seed):
        generator.manual_seed(seed)
        return [actor(TensorDict(observation=torch.ones(2, device=device)))["action"].item() for _ in range(2)]

    streams = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = actions(0)
    assert len({*first, *actions(1)}) == 4
    assert actions(0) == first
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), streams)
    generator.manual_seed(0)
    with envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        actor(TensorDict(observation=torch.ones(2, device=device)))
    assert actor(TensorDict(observation=torch.ones(2, device=device)))["action"].item() == first[0]


@pytest.mark.parametrize("slices", [False, True])
def test_a_generator_on_the_device_decides_prioritized_samples(slices):
    def sample(seed):
        kind = functools.partial(data.PrioritizedSliceSampler, slice_len=2) if slices else data.PrioritizedSampler
        storage, generator = data.LazyTensorStorage(50, device="cuda"), torch.Generator("cuda").manual_seed(seed)
        buffer = data.TensorDictReplayBuffer(storage=storage, sampler=kind(50, 1, 1), generator=generator)
        buffer.extend(TensorDict(number=torch.arange(50), episode=torch.arange(50) // 10, batch_size=[50]))
        return buffer.sample(8)["number"].tolist()

    assert sample(0) == sample(0) != sample(1)


def recurrent_policy():
    memory = modules.LSTMModule(3, 4, in_key="observation", out_key="features")
    return TensorDictSequential(memory, TensorDictModule(nn.Linear(4, 1), ["features"], ["action"]))


def env_with_memory():
    primer = recurrent_policy()[0].make_tensordict_primer()
    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.Compose(envs.InitTracker(), primer))


@pytest.mark.fixes("collectors.recurrent_weights")
def test_an_update_reaches_the_lstm_of_a_worker(served):
    policy = recurrent_policy().cuda()
    devices = {"policy_device": "cuda:0", "env_device": "cpu", "storing_device": "cpu"}
    collector = MultiSyncCollector([env_with_memory], policy, frames_per_batch=2, **devices)
    try:
        collector.next()
        for weight in policy[0].parameters():
            weight.data = torch.zeros_like(weight)  # in new memory, as after cuDNN has moved it
        collector.update_policy_weights_()
        batch = collector.next()
    finally:
        collector.shutdown()
    assert torch.allclose(batch["next", "recurrent_state_c"], batch["recurrent_state_c"] / 2)  # all gates are half open

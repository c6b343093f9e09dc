import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import CatFrames, Compose, GymEnv, SerialEnv, StepCounter, TransformedEnv

pytestmark = pytest.mark.filterwarnings("ignore")


def rows_drawn(steps, capacity, padding="same", hidden=(), envs=0, device="cpu"):
    """Of episodes of six steps, after checking the stacks against the env's."""
    frames = CatFrames(4, dim=-1, in_keys=["observation"], out_keys=["stack"], padding=padding)
    base = SerialEnv(envs, lambda: GymEnv("Pendulum-v1")) if envs else GymEnv("Pendulum-v1")
    rollout = TransformedEnv(base, Compose(StepCounter(6), frames)).rollout(steps, break_when_any_done=False)
    rollout["row"] = torch.arange(rollout.numel()).view(rollout.shape)
    transform, sampler = frames.make_rb_transform_and_sampler(batch_size=400)
    storage = LazyTensorStorage(capacity, ndim=rollout.ndim, device=device)
    buffer = ReplayBuffer(storage=storage, sampler=sampler, transform=transform, batch_size=400)
    for batch in rollout.exclude(*hidden).split(3, -1):
        buffer.extend(batch.clone())
    sample = buffer.sample().cpu()
    for key in ("stack", ("next", "stack")):
        assert torch.equal(sample[key], rollout.reshape(-1)[key][sample["row"]])
    return sample["row"].unique().tolist()


@pytest.mark.fixes("catframes.sampler")
@pytest.mark.parametrize("hidden", [(), ("step_count",)])
@pytest.mark.parametrize("padding", ["same", "constant"])
def test_every_step_is_drawn(padding, hidden):
    assert rows_drawn(14, 14, padding, hidden) == list(range(14))


@pytest.mark.parametrize("hidden", [(), ("step_count",)])
def test_no_step_is_drawn_whose_frames_were_overwritten(hidden):
    assert rows_drawn(18, 17, hidden=hidden) == list(range(4, 18))


def test_first_steps_wait_until_some_episode_has_ended():
    assert rows_drawn(5, 9, "constant") == [3, 4]


def test_batched_envs_on_a_device(accelerator):
    assert rows_drawn(9, 30, "constant", envs=2, device=accelerator) == list(range(18))

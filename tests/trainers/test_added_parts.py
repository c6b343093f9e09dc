"""What the plugin adds to a trainer's checkpoint: its replay buffer, and the objects behind its operations."""

import functools

import pytest
import torch
from torchrl import data
from torchrl.envs.transforms import MultiStepTransform
from torchrl.trainers import TrainerHookBase

from tests.trainers.builders import algorithm_trainer, make_env, plain_trainer, replay_buffer
from tests.trainers.test_resume import check_resumes, in_formats, options  # noqa: F401
from torchrl_devicefix.state.encoding import encode_tensordict

pytestmark = pytest.mark.filterwarnings("ignore")
# ruff: noqa: F811


@pytest.mark.fixes("trainers.resume", match="differs")
@in_formats("directory", "torch", "memmap")
def test_schedulers_whose_step_was_registered(options, tmp_path):
    def make(**kwargs):
        trainer = plain_trainer(**kwargs)
        drops = torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [1, 6])
        trainer.register_op("post_steps", drops.step)
        decay = torch.optim.lr_scheduler.MultiplicativeLR(trainer.optimizer, lambda step: 1 - step / 99)
        trainer.register_op("post_optim", functools.partial(decay.step))
        return trainer

    check_resumes(make, options, tmp_path / "run")


@in_formats("directory", "torch", "memmap")
def test_a_prioritized_n_step_buffer(options, tmp_path):
    def make(**kwargs):
        kind = functools.partial(data.TensorDictPrioritizedReplayBuffer, alpha=0.7, beta=0.5)
        buffer = replay_buffer(kind=kind, transform=MultiStepTransform(2, 0.9), generator=torch.Generator())
        return algorithm_trainer("DQN", replay_buffer=buffer, **kwargs)

    check_resumes(make, options, tmp_path / "run")


class Counter:
    def __init__(self):
        self.calls, self.weigh = torch.zeros(()), lambda: 1

    def __call__(self):
        self.calls = self.calls + self.weigh()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        self.calls, self.weigh = state["calls"], state["weigh"]


def test_a_hook_keeps_its_functions_and_its_device(accelerator):
    saved, loaded, hooks = plain_trainer(8), plain_trainer(), [Counter(), Counter()]
    for trainer, hook in zip((saved, loaded), hooks, strict=True):
        trainer.register_op("post_steps", hook)
    hooks[0]()
    hooks[1].calls, hooks[1].weigh = torch.zeros((), device=accelerator), lambda: 10
    loaded.load_state_dict(saved.state_dict())
    hooks[1]()
    assert hooks[1].calls.item() == hooks[0].calls.item() + 10 > 10 and hooks[1].calls.device == accelerator


def test_nothing_is_saved_twice():
    class Stateless(TrainerHookBase):
        def __call__(self):
            pass

    trainer = plain_trainer()
    before = set(trainer.state_dict()["devicefix"]["parts"])
    for operation in (trainer.collector.update_policy_weights_, trainer.optimizer.zero_grad, trainer.loss_module.train):
        trainer.register_op("post_steps", operation)
    trainer.register_op("shutdown", trainer.collector.env.close)
    trainer.register_op("post_steps", Stateless())
    assert set(trainer.state_dict()["devicefix"]["parts"]) == before


def test_a_part_that_cannot_give_its_state_does_not_stop_the_save():
    trainer, hook = plain_trainer(), Counter()
    hook.calls = object()
    trainer.register_op("post_steps", hook)
    with pytest.warns(UserWarning, match="cannot hold the trainer's Counter_1: it holds a object"):
        assert "loss_module" in trainer.state_dict()


@in_formats("torch", "memmap")
def test_the_file_does_not_grow_with_unused_capacity(options, tmp_path):
    buffer = data.TensorDictReplayBuffer(storage=data.LazyMemmapStorage(200_000), batch_size=4)
    algorithm_trainer("DQN", 8, replay_buffer=buffer, save_trainer_file=tmp_path / "run", **options()).train()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 200_000


def test_a_buffer_that_does_not_fit_stays_as_it_is_and_the_run_goes_on():
    (saved := algorithm_trainer("DQN")).replay_buffer.extend(make_env().rollout(16, break_when_any_done=False))
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(10), batch_size=4)
    resumed = algorithm_trainer("DQN", 24, replay_buffer=buffer)
    with pytest.warns(UserWarning, match="replay_buffer stays as it is.*holds 16 rows"):
        resumed.load_state_dict(saved.state_dict())
    resumed.train()
    assert len(buffer) == 10


def test_a_buffer_that_no_longer_prefetches():
    saved, resumed = (algorithm_trainer("DQN", replay_buffer=replay_buffer(prefetch=count)) for count in (2, None))
    saved.replay_buffer.extend(make_env().rollout(4))
    saved.replay_buffer.sample()
    resumed.load_state_dict(saved.state_dict())
    assert len(resumed.replay_buffer) == len(saved.replay_buffer) > 0


def test_the_held_back_steps_that_release_0_1_kept_in_the_trainers_state():
    transforms = [MultiStepTransform(2, 0.9) for _ in range(2)]
    saved, resumed = (plain_trainer(8, buffer=replay_buffer(transform=transform)) for transform in transforms)
    saved._modules["replay_buffer"].extend(make_env().rollout(4))
    state = saved.state_dict()
    del state["replay_buffer"]["replay_buffer"]["devicefix"]
    state["devicefix"]["version"] = 1
    state["devicefix"]["parts"]["MultiStepTransform_1"] = {"steps": encode_tensordict(transforms[0]._buffer)}
    resumed.load_state_dict(state)
    assert (transforms[1]._buffer == transforms[0]._buffer).all()

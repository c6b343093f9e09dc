import pytest
import torch
from tensordict.nn import TensorDictSequential

from tests.stock import stock_torchrl
from tests.trainers.builders import algorithm_trainer, assert_same_weights, trained

pytestmark = pytest.mark.filterwarnings("ignore")


def td3(frames=24, **options):
    trainer = algorithm_trainer("TD3", frames, **options)
    trainer.exploration_module.annealing_num_steps = 90  # from 1 to 0.1, so 0.01 a frame
    return trainer


@pytest.mark.fixes("trainers.annealing")
@pytest.mark.parametrize("hooks", [0, 1])
def test_the_collector_is_sent_the_annealed_module_after_each_batch(hooks):
    trainer, sent = td3(), {}
    update = trainer.collector.update_policy_weights_

    def noting(weights):
        sent[trainer.collected_frames] = weights["module", "1", "sigma"].item()
        update(weights)

    trainer.collector.update_policy_weights_ = noting
    for _ in range(hooks):
        trainer.register_op("post_steps", lambda: None)
    trainer.train()
    assert sent == pytest.approx({8: 0.92, 16: 0.84, 24: 0.76})


@pytest.mark.parametrize("stage", ["post_steps", "pre_optim_steps"])
def test_a_run_that_anneals_by_a_hook_is_as_on_stock(stage):
    def run():
        trainer = td3()
        trainer.register_op(stage, trainer.exploration_module.step, frames=3)
        return trained(trainer), trainer.exploration_module.sigma

    with stock_torchrl():
        weights, sigma = run()
    got = run()
    torch.testing.assert_close(got[1], sigma)
    torch.testing.assert_close(got[0], weights)


def test_a_resumed_run_goes_on_along_the_schedule(tmp_path):
    whole = trained(straight := td3())
    first = td3(16, save_trainer_file=tmp_path / "run")
    first.train()
    second = td3(seed=None)
    second.load_from_file(tmp_path / "run")
    assert_same_weights(trained(second), whole)
    assert second.exploration_module.sigma == straight.exploration_module.sigma


def test_a_module_inside_a_sequence_is_annealed():
    trainer = td3(8)
    noise = trainer.exploration_module
    trainer.exploration_module = TensorDictSequential(noise)
    trainer.train()
    assert noise.sigma.item() == pytest.approx(0.92)

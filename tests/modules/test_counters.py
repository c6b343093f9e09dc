"""Layers and transforms with a counter, at step one million. The counter is set, as a checkpoint would set it."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import envs, modules
from torchrl.data import Bounded
from torchrl.envs.transforms.rnd import RunningMeanStd

from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
MILLION = 1_000_000
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.mark.fixes("modules.batch_renorm")
@DTYPES
@pytest.mark.parametrize("smooth", [False, True])
def test_batch_renorm_normalises_by_its_running_statistics(smooth, dtype):
    layer = modules.BatchRenorm1d(4, smooth=smooth)
    layer.load_state_dict({**layer.state_dict(), "num_batches_tracked": torch.tensor(MILLION)})
    batch = (torch.randn(64, 4) * 1.5 + 0.5).to(dtype)
    assert torch.allclose(layer.to(dtype)(batch), batch, atol=1e-4 if dtype == torch.float32 else 0.1)
    assert layer.num_batches_tracked == layer.warmup_steps


@pytest.mark.parametrize(("warmup", "steps"), [(5, 10), (0, 20)])
def test_batch_renorm_is_as_on_stock_until_it_would_run_away(warmup, steps):
    def outputs():
        torch.manual_seed(0)
        layer = modules.BatchRenorm1d(4, warmup_steps=warmup)
        return torch.stack([layer(torch.randn(8, 4)) for _ in range(steps)])

    ours = outputs()
    with stock_torchrl():
        assert torch.equal(ours, outputs())


@DTYPES
def test_exploration_has_reached_the_end_of_its_schedule(dtype):
    spec, schedule = Bounded(-1, 1, (1,)), {"annealing_num_steps": 1000}
    greedy, gaussian = modules.EGreedyModule(spec, **schedule), modules.AdditiveGaussianModule(spec, **schedule)
    drifting = modules.OrnsteinUhlenbeckProcessModule(spec, **schedule)
    for module in (greedy, gaussian, drifting):
        module.to(dtype).step(MILLION)
    assert [greedy.eps.item(), gaussian.sigma.item(), drifting.eps.item()] == pytest.approx([0.1] * 3)


def test_the_ornstein_uhlenbeck_process_keeps_its_least_sigma():
    module = modules.OrnsteinUhlenbeckProcessModule(Bounded(-1, 1, (1,)), sigma_min=0.05)
    assert module.ou.current_sigma(torch.tensor(MILLION)).item() == pytest.approx(0.05)


def weighs_a_batch_by_its_share(norm, dtype):
    """After a million samples with the mean 0, a thousand ones move the mean by a thousandth."""
    norm.count.fill_(MILLION)
    nn.ModuleList([norm]).to(dtype)
    norm.update(torch.ones(1000, 1))
    return norm.count == MILLION + 1000 and norm.mean.item() == pytest.approx(1 / 1001, rel=1e-4)


@pytest.mark.parametrize("kind", [RunningMeanStd, modules.RunningValueNorm])
def test_running_moments(kind):
    assert weighs_a_batch_by_its_share(kind(), torch.float32)


@pytest.mark.fixes("transforms.running_moments")
@pytest.mark.parametrize("kind", [RunningMeanStd, modules.RunningValueNorm])
def test_running_moments_in_half_precision(kind):
    assert weighs_a_batch_by_its_share(kind(), torch.bfloat16)


@pytest.mark.parametrize("decay", [1.0, 0.999])
def test_vecnorm_gives_a_sample_its_documented_weight(decay):
    norm = envs.VecNormV2(["x"], decay=decay)
    norm._step(TensorDict(), TensorDict(x=torch.zeros(1)))
    norm._count.fill_("x", MILLION)
    norm._step(TensorDict(), TensorDict(x=torch.ones(1)))
    assert norm.loc["x"].item() == pytest.approx(1 - decay or 1 / (MILLION + 1), rel=1e-3)


def test_the_step_counter_truncates_at_its_limit():
    env = envs.PendulumEnv().append_transform(envs.StepCounter(MILLION))
    start = env.reset()
    start["step_count"] += MILLION - 2
    rollout = env.rollout(5, tensordict=start, auto_reset=False)
    assert rollout["next", "step_count"].flatten().tolist() == [MILLION - 1, MILLION]

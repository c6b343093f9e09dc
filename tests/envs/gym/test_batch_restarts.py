"""The end of some episodes in a batch on threads, under a script's transforms."""

from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Unbounded

from tests.envs.dm_control.helpers import assert_same
from tests.envs.gym.batches import drive, on_both, threaded
from torchrl_devicefix.envs.gym.batch import restarts

pytest.importorskip("mujoco.batch")
NAME = "InvertedPendulum-v5"


class Noting(envs.Transform):
    """Keeps what each reset is given, and gives the entries of ``extra``."""

    def __init__(self, **extra):
        super().__init__()
        self.seen, self.extra = [], extra

    def _reset(self, tensordict, tensordict_reset):
        self.seen += [tensordict.clone(), tensordict_reset.clone()]
        return tensordict_reset.update({key: value.clone() for key, value in self.extra.items()})


CHAINS = {
    "usual": lambda: [envs.DoubleToFloat(), envs.InitTracker(), envs.RewardSum(), envs.StepCounter()],
    "history": lambda: [
        envs.CatFrames(3, dim=-1, in_keys=["observation"]),
        envs.ObservationNorm(1, 2, ["observation"]),
    ],
    "nested": lambda: [
        envs.RenameTransform(["observation"], [("agent", "observation")]),
        envs.TensorDictPrimer({("agent", "state"): Unbounded((3, 2))}, random=True),
    ],
    "a new entry": lambda: [Noting(new=torch.ones(3, 2))],
    "another dtype": lambda: [Noting(noise=torch.ones(3, dtype=torch.float64))],
}


def policy(data):
    more = TensorDict(scale=torch.rand(3, 2), batch_size=[3])
    return data.update({"action": torch.rand(3, 1) * 6 - 3, "noise": torch.rand(3), "more": more})


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_transforms_see_and_give_what_they_do_on_stock(device):
    def run(base):
        results = []
        for chain in CHAINS.values():
            env = envs.TransformedEnv(base, envs.Compose(noting := Noting(), *chain()))
            env.set_seed(0)
            following = env.reset()
            for _ in range(12):
                stepped, following = env.step_and_maybe_reset(policy(following.copy()))
                results += [stepped, following]
            assert len(noting.seen) > 4
            results += noting.seen
        return results

    with mock.patch.object(restarts, "_transformed", wraps=restarts._transformed) as transformed:
        ours, theirs = on_both(run, NAME, device=device)
    assert transformed.call_count >= len(CHAINS)
    assert_same(ours, theirs)
    assert [list(own.keys(True)) for own in ours] == [list(own.keys(True)) for own in theirs]


def test_torchrls_reset_runs_if_it_is_patched_or_a_transform_asks_for_it():
    env = envs.TransformedEnv(threaded(NAME), counter := envs.StepCounter())
    with mock.patch.object(restarts, "_merge", wraps=restarts._merge) as merge:
        expected, merges = drive(env, 12), merge.call_count
        for holder, name in ((envs.EnvBase, "reset"), (envs.Compose, "_reset"), (envs.GymEnv, "_reset")):
            with mock.patch.object(holder, name, autospec=True, side_effect=getattr(holder, name)) as patch:
                assert_same(drive(env, 12), expected)
            assert patch.call_count > merges
        counter.enable_inv_on_reset = True
        assert_same(drive(env, 12), expected)
    assert merge.call_count == merges > 0


def test_a_flag_that_a_transform_raises_at_a_reset_is_refused_as_on_stock():
    env = envs.TransformedEnv(threaded(NAME), noting := Noting())
    following = drive(env, 0)[-1]
    noting.extra = {"done": torch.ones(3, 1, dtype=torch.bool)}
    with pytest.raises(RuntimeError, match="True after reset on specified"):
        drive(env, 12, following)

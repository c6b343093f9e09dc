import pytest
import torch
from torchrl.envs import EnvCreator, GymEnv, TransformedEnv, VecNorm, VecNormV2

from torchrl_devicefix.state.host_copies import copy_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def creator(norm=VecNormV2, name="Pendulum-v1"):
    return EnvCreator(lambda: TransformedEnv(GymEnv(name), norm(in_keys=["reward", "observation"])))


@pytest.mark.fixes("envs.creator_state", raises=AttributeError, match="copy_")
@pytest.mark.parametrize("norm", [VecNormV2, VecNorm])
def test_its_old_and_new_envs_get_the_loaded_statistics(norm):
    saved, loaded = creator(norm), creator(norm)
    earlier, trained = loaded(), saved()
    trained.rollout(10)
    loaded.load_state_dict(copy_state(saved.state_dict()))
    for env in earlier, loaded():
        torch.testing.assert_close(env.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (lambda: creator(name="CartPole-v1").state_dict(), ValueError, "observation does not fit"),
        (lambda: creator(VecNorm).state_dict(), KeyError, "envs lack"),
        (lambda: None, TypeError, "NoneType"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, error, message):
    loaded = creator()
    before = copy_state(loaded.state_dict())
    with pytest.raises(error, match=message):
        loaded.load_state_dict(other())
    torch.testing.assert_close(loaded.state_dict(), before, rtol=0, atol=0)

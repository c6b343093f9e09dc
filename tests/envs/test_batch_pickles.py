"""What the pickles of both kinds of batch hold."""

import copy
import io
import pickle

import pytest
from torchrl.envs import DMControlEnv, GymEnv

from tests.envs.dm_control.helpers import assert_same, play
from torchrl_devicefix.state import envelope

pytest.importorskip("mujoco.batch")

DM_CONTROL = "torchrl_devicefix.envs.dm_control.batch.env.BatchedDMControlEnv"
GYM = "torchrl_devicefix.envs.gym.batch.vector_env.ThreadedVectorEnv"
# Stored pickles name these classes, so they must stay importable from there.
KINDS = {
    "task": (lambda: DMControlEnv("reacher", "easy", num_envs=2, time_limit=0.09), DM_CONTROL),
    "tasks": (lambda: DMControlEnv("reacher", ["easy", "hard"], num_envs=2, time_limit=0.09), DM_CONTROL),
    "gym": (lambda: GymEnv("Hopper-v5", num_envs=2, max_episode_steps=5), GYM),
}


class Listing(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.ours = set()

    def find_class(self, module, name):
        if module.startswith("torchrl_devicefix"):
            self.ours.add(f"{module}.{name}")
        return super().find_class(module, name)


def draw_gravity(random, model):
    return {"opt.gravity": random.uniform(-9, 0, 3)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_names_one_class_of_ours_and_goes_on(kind):
    make, name = KINDS[kind]
    (env := make()).set_seed(0)
    env.set_model({"dof_damping": env.get_model("dof_damping") * [[2], [3]]})
    env.redraw_model(draw_gravity)
    following = env.step_mdp(env.rollout(3)[:, -1])
    other = (listing := Listing(pickle.dumps(env))).load()
    assert listing.ours == {name}
    assert_same(play(other, 12, following.clone()), play(env, 12, following))


@pytest.mark.parametrize("kind", ["task", "gym"])
def test_a_pickle_of_a_later_format_is_refused(kind, monkeypatch):
    env = KINDS[kind][0]()
    with monkeypatch.context() as later:
        later.setattr(envelope, "VERSION", 99)
        data = pickle.dumps(env)
    with pytest.raises(ValueError, match="format version 99"):
        pickle.loads(data)


def test_a_shallow_copy_shares_the_simulations():
    env = KINDS["task"][0]()
    before = env.get_data("qpos")
    copy.copy(env).rollout(2)
    assert (env.get_data("qpos") != before).all()

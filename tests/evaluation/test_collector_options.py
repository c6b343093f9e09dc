from torchrl.collectors import Evaluator
from torchrl.envs import GymEnv, SerialEnv

from tests.collectors.builders import linear_policy


def test_create_env_kwargs_reach_the_workers_of_a_batched_env():
    env = SerialEnv(1, GymEnv, create_env_kwargs={"env_name": "Pendulum-v1"})
    options = {"create_env_kwargs": {"g": 1.5}}
    evaluator = Evaluator(env, linear_policy(3), num_trajectories=1, max_steps=3, collector_kwargs=options)
    try:
        assert evaluator.evaluate()["eval/reward"] < 0
        assert env._envs[0].unwrapped.g == 1.5
    finally:
        evaluator.shutdown()

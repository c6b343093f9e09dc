"""Collectors on a user's own ``EnvBase``, on torchrl's envs, and on those of other libraries."""

import copy
import gc
import pickle
import warnings
import weakref

import gymnasium
import pytest
import torch
from torchrl import envs
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv

from tests.collectors.builders import HiddenDrift, assert_same, parallel
from tests.envs.gym.helpers import Sealed, stored
from tests.evaluation.toys import forking
from tests.simulation.toys import nothing, toy
from tests.stock import stock_torchrl
from torchrl_devicefix import ResumeWarning

FIX = "envs.simulation_state"


def minigrid():
    wrappers = pytest.importorskip("minigrid.wrappers")
    return GymWrapper(wrappers.ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0", max_steps=7)))


def pursuit():
    game = pytest.importorskip("pettingzoo.sisl.pursuit.pursuit")
    return envs.PettingZooWrapper(game.parallel_env(max_cycles=5, n_evaders=3, n_pursuers=2, x_size=8, y_size=8))


def tic_tac_toe():
    game = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    return envs.PettingZooWrapper(game.env(), use_mask=True)


def vmas(**options):
    pytest.importorskip("vmas")
    return envs.VmasEnv("balance", num_envs=2, max_steps=5, **options)


ENVS = {
    "own": HiddenDrift,
    "own under transforms": lambda: TransformedEnv(HiddenDrift(), StepCounter(4)),
    "own in a SerialEnv": lambda: SerialEnv(2, HiddenDrift),
    "own in a ParallelEnv": lambda: parallel(HiddenDrift),
    "pendulum": lambda: envs.PendulumEnv().append_transform(StepCounter(4)),
    "pursuit": pursuit,
    "tic-tac-toe": tic_tac_toe,
    "vmas": vmas,
}


def collector(env, seed=0):
    if seed is not None:
        env.set_seed(seed)
    return Collector(env, lambda td: env.rand_action(td), frames_per_batch=6)  # it reads the current masks


def take(made, count=2):
    return [made.next().exclude("collector").clone() for _ in range(count)]


def check_resumes(make):
    unbroken = collector(make())
    take(unbroken)
    state, expected = stored(unbroken.state_dict()), take(unbroken)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        (resumed := collector(make(), seed=None)).load_state_dict(state | {"policy_state_dict": {}}, strict=False)
    assert_same(take(resumed), expected)
    unbroken.shutdown(), resumed.shutdown()


@pytest.mark.fixes(FIX, raises=(AssertionError, ValueError))
@pytest.mark.parametrize("name", ["own", "pendulum"])
def test_stock_starts_another_episode(name):
    check_resumes(ENVS[name])


@pytest.mark.parametrize("make", [*ENVS.values(), minigrid], ids=[*ENVS, "minigrid"])
def test_it_resumes_exactly_with_no_warning(make):
    check_resumes(make)


@pytest.mark.parametrize("name", ["own under transforms", "own in a SerialEnv", "pendulum", "pursuit"])
def test_seeded_results_are_stocks_also_between_saves(name):
    def run(saves):
        torch.manual_seed(0)
        made = collector(ENVS[name]())
        return [(saves and made.state_dict(), *take(made, 1))[1] for _ in range(3)]

    with stock_torchrl():
        expected = run(False)
    assert_same(run(True), expected)


def test_a_seed_that_vmas_is_built_with_counts():
    (saved := collector(vmas(seed=0), None)).next()
    with pytest.warns(ResumeWarning, match="another seed"):
        collector(vmas(seed=1), None).load_state_dict(saved.state_dict())


def test_an_env_on_a_device_loads_on_the_host_and_back(accelerator):
    class OnDevice(HiddenDrift):
        def _step(self, tensordict):
            self.last = tensordict["action"]
            return super()._step(tensordict)

    source, host, back = OnDevice(accelerator), OnDevice("cpu"), OnDevice(accelerator)
    source.rollout(2), back.rollout(1)
    host.set_simulation_state(source.get_simulation_state())
    back.set_simulation_state(host.get_simulation_state())
    assert (host.last.device.type, host.point.device.type) == ("cpu", "cpu")
    assert (back.last.device, back.point.device.type) == (accelerator, "cpu")
    assert back.last.item() == source.last.item()


def test_an_env_of_another_library_is_not_looked_into():
    foreign = type("Foreign", (HiddenDrift,), {"__module__": "torchrl.envs.libs.foreign"})
    (saved := collector(foreign())).next()
    with pytest.warns(ResumeWarning, match="does not know where a Foreign keeps its state"):
        state = saved.state_dict()
    expected = torch.get_rng_state()
    with pytest.warns(ResumeWarning, match="starts a new episode"):
        (resumed := collector(foreign())).load_state_dict(state)
    torch.rand(3)
    resumed.reset()
    assert resumed.env._simulation().watch.set_up is None and torch.equal(torch.get_rng_state(), expected)


def test_watching_leaves_no_trace_in_a_pickle_and_keeps_no_env_alive():
    (env := HiddenDrift()).rand_step(env.reset())
    assert b"torchrl_devicefix" not in pickle.dumps(env)
    watched, env = weakref.ref(env), None
    gc.collect()
    assert watched() is None


def test_a_shallow_copy_saves_itself_and_not_the_original():
    (env := HiddenDrift()).rollout(1)
    (twin := copy.copy(env)).reset()
    twin.rand_step(twin.rand_step(twin.reset())["next"].exclude("reward"))
    with pytest.warns(ResumeWarning, match="set up differently"):
        (loading := HiddenDrift()).set_simulation_state(twin.get_simulation_state())
    assert loading.age == 0 != env.age


def test_a_compiled_step_is_a_step():
    check_resumes(lambda: envs.PendulumEnv().compile(backend="eager"))


@pytest.mark.parametrize("place", ["env", "policy"])
def test_a_save_on_ctrl_c_resumes_with_no_false_transition(place):
    armed = [True]

    def look(env, where="env"):
        if where == place and env.t == 3 and armed and armed.pop():
            raise KeyboardInterrupt
        return env.t

    def make():
        env = toy(nothing, nothing, look)
        return Collector(env, lambda td: (look(env.unwrapped, "policy"), env.rand_action(td))[1], frames_per_batch=4)

    with pytest.raises(KeyboardInterrupt):
        (saved := make()).next()
    with pytest.warns(ResumeWarning, match="Save between two"):
        state = saved.state_dict()
    with pytest.warns(ResumeWarning, match="starts a new episode"):
        (resumed := make()).load_state_dict(state)
    batch = resumed.next()
    assert (
        batch["observation"].flatten().tolist() == [0, 1, 2, 3]
        and (batch["next", "observation"] == batch["observation"] + 1).all()
    )


def test_a_save_in_the_hook_before_a_batch_is_exact():
    states = []
    saved = Collector(HiddenDrift(), frames_per_batch=2, pre_collect_hook=lambda: states.append(saved.state_dict()))
    _, expected = take(saved)
    (resumed := Collector(HiddenDrift(), frames_per_batch=2)).load_state_dict(states[1])
    assert_same(take(resumed, 1), [expected])


def test_as_an_error_the_warning_leaves_a_collector_as_it_was():
    saved, loading, twin = (collector(GymEnv("Pendulum-v1"), seed) for seed in (0, 1, 1))
    take(saved)
    with warnings.catch_warnings(), pytest.raises(ResumeWarning, match="another seed"):
        warnings.simplefilter("error", ResumeWarning)
        loading.load_state_dict(saved.state_dict())
    assert_same(*((torch.manual_seed(0), take(made))[1] for made in (loading, twin)))


def test_the_main_process_says_what_a_worker_cannot_save():
    with forking():
        made = MultiSyncCollector([lambda: GymWrapper(Sealed())], frames_per_batch=2)
    try:
        with pytest.warns(ResumeWarning, match=r"will start a new episode: Sealed\.engine"):
            state = made.state_dict()
        with pytest.warns(ResumeWarning, match=r"starts a new episode: Sealed\.engine"):
            made.load_state_dict(state)
    finally:
        made.shutdown()

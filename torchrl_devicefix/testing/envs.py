"""The contract of a transform or an env: its state follows it, and saves, loads and copies at any time."""

from __future__ import annotations

import copy
import functools
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping

import cloudpickle
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.state.streams import process_state_kept
from torchrl_devicefix.testing import scenarios, simulated_device
from torchrl_devicefix.testing.contract import ContractError
from torchrl_devicefix.testing.env_trial import Trial, differences, host_copies, saved, tensors, through_a_file

Names = str | Iterable[str]
Scenario = Callable[[Trial], object]
Copier = Callable[[EnvBase], EnvBase]


def check_transform(
    make_transform: Callable[[], Transform],
    make_env: Callable[[], EnvBase] | None = None,
    device: torch.device | str | None = None,
    *,
    only: Names | None = None,
    skip: Names = (),
) -> None:
    """Check that a transform survives every move, copy and load, before its first use and after.

    Args:
        make_transform: Builds the transform afresh. It is called under a fixed seed.
        make_env: Builds the env to put it on, on the CPU. By default, one with an ``"observation"`` of 3 floats, a
            bounded ``"action"`` of 2 and a ``"reward"``.
        device: The second device. By default, the simulated one.
        only: Scenarios to run, such as ``"copy.clone"``, or groups of them: ``"move"``, ``"load"`` and ``"copy"``.
            By default, all.
        skip: Scenarios or groups to leave out.

    Raises:
        ContractError: The message lists what broke in each scenario, by attribute path.
    """
    make_base = make_env or _Drift
    _check_factory("make_transform", make_transform, Transform)
    _check_factory("make_env", make_base, EnvBase)

    def on_new_env(copier: Callable[[Transform], Transform]) -> Copier:
        def copy_of(env: EnvBase) -> EnvBase:
            transform = env.transform
            transform.reset_parent()  # or the env would be copied too, and it may not allow that
            try:
                return TransformedEnv(make_base().to(env.device or CPU), copier(transform), auto_unwrap=False)
            finally:
                transform.set_container(env)

        return copy_of

    copiers = {name: on_new_env(copier) for name, copier in _COPIERS.items()}
    known = {**_MOVES_AND_LOADS, **_copies(copiers)}
    known["copy.clone"] = functools.partial(_clone, copier=on_new_env(lambda transform: transform.clone()))
    # A user's env may count steps of its own, and need not save them.
    known["load.resume"] = functools.partial(_resume, from_longer_run=make_env is None)
    names = scenarios.chosen(known, only, skip)
    _run("transform", lambda: TransformedEnv(make_base(), make_transform(), auto_unwrap=False), device, known, names)


def check_env(
    make_env: Callable[[], EnvBase],
    device: torch.device | str | None = None,
    *,
    only: Names | None = None,
    skip: Names = (),
) -> None:
    """Check that an env survives every move, copy and load, before its first use and after.

    Args:
        make_env: Builds the env afresh, on the CPU. It is called under a fixed seed, and its envs are closed.
        device: The second device. By default, the simulated one.
        only: Scenarios to run, such as ``"load.resume"``, or groups of them: ``"move"``, ``"load"`` and ``"copy"``.
            By default, all.
        skip: Scenarios or groups to leave out. Skip ``"copy"`` for a simulator that cannot be pickled.

    Raises:
        ContractError: The message lists what broke in each scenario, by attribute path.
    """
    _check_factory("make_env", make_env, EnvBase)
    known = {**_MOVES_AND_LOADS, **_copies(_COPIERS)}
    _run("env", make_env, device, known, scenarios.chosen(known, only, skip))


def _run(
    subject: str,
    make_env: Callable[[], EnvBase],
    device: torch.device | str | None,
    known: Mapping[str, Scenario],
    names: list[str],
) -> None:
    second = simulated_device() if device is None else torch.empty(0, device=device).device
    failures, cause = [], None
    with process_state_kept(second), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        control = Trial(make_env, second)
        try:
            env = control.used(control.new())  # an error here is no fault of a move, and is not caught
            if env.device not in (None, CPU):
                raise ValueError(f"The env must be built on the CPU, but it is on {env.device}.")
        finally:
            control.close()
        for name in names:
            trial = Trial(make_env, second)
            try:
                known[name](trial)
            except Exception as error:
                cause = cause or error
                trial.problems[:0] = [scenarios.describe(error), *trial.strays()]
            finally:
                trial.close()
            if trial.problems:
                failures.append(scenarios.report(name, list(dict.fromkeys(trial.problems))))
    if failures:
        summary = f"The {subject} failed {len(failures)} of {len(names)} scenarios."
        raise ContractError("\n".join([summary, *failures])) from cause


def _check_factory(name: str, factory: Callable[[], object], kind: type) -> None:
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise TypeError(f"{name} must be a function that builds a new {kind.__name__}, not a {type(factory).__name__}.")
    with process_state_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first, second = factory(), factory()
    for made in (first, second):
        if isinstance(made, EnvBase):
            made.close(raise_if_closed=False)
    if not isinstance(first, kind):
        raise TypeError(f"{name} must return a {kind.__name__}, but returned a {type(first).__name__}.")
    if first is second:
        raise ValueError(f"{name} must build a new {kind.__name__} each time, because the check moves and runs it.")


def _load(trial: Trial, source: EnvBase, target: EnvBase, *, from_file: bool = False) -> None:
    expected, state = saved(source), source.state_dict()
    state = through_a_file(state) if from_file else state
    target.load_state_dict(state)
    found = saved(target)
    # A transform may keep, or make, statistics that the source does not have yet.
    trial.expect_same("the load did not restore", {path: found[path] for path in expected if path in found}, expected)
    if not isinstance(target, ParallelEnv):
        trial.expect_apart(target, tensors(state), "the state dict")
    trial.expect_works_on(target, target.device or CPU)
    trial.expect_same("running the loaded env changed the source's", saved(source), expected)


def _expect_alike(trial: Trial, env: EnvBase, original: EnvBase, what: str) -> None:
    """Compare behaviour, which shows state that is neither saved nor copied."""
    first, second = trial.used(trial.new()), trial.used(trial.new())
    if differences(trial.rollout(first), trial.rollout(second)):
        return  # not reproducible from its seed
    held = [host_copies(tensors(_transform_or_env(each))) for each in (env, original)]
    if keys := differences(trial.rollout(env), trial.rollout(original)):
        trial.problems.append(f"the {what} gives other values for rollout{keys[0]}")
        prefix = "transform." if isinstance(env, TransformedEnv) else ""
        trial.problems += [f"{prefix}{path} differs from the original's" for path in differences(*held)]


def _transform_or_env(env: EnvBase) -> torch.nn.Module:
    return env.transform if isinstance(env, TransformedEnv) else env


def _resume(trial: Trial, *, from_longer_run: bool = False) -> None:
    source, target = trial.used(trial.new()), trial.used(trial.new(), seed_=1)
    if from_longer_run:  # or a count that is not saved would be right by chance
        trial.used(source)
    target.load_state_dict(through_a_file(source.state_dict()))
    _expect_alike(trial, target, source, "resumed env")


def _load_inside_module(trial: Trial) -> None:
    source, target = trial.used(trial.new()), trial.new()
    if isinstance(source, SerialEnv | ParallelEnv):
        return  # their state_dict takes no prefix
    holders = [torch.nn.ModuleDict({"env": env}) for env in (source, target)]
    holders[1].load_state_dict(holders[0].state_dict())
    trial.expect_same("the load did not restore", saved(holders[1]), saved(holders[0]))


def _copy(trial: Trial, copier: Copier, *, used: bool) -> None:
    original = trial.new().to(trial.device)
    if used:
        trial.used(original)
    expected, twin = saved(original), trial.keep(copier(original))
    trial.expect_same("the copy lost", saved(twin), expected)
    trial.expect_apart(twin, tensors(original), "the original")
    trial.expect_works_on(twin, trial.device)
    trial.expect_same("running the copy changed the original's", saved(original), expected)


def _clone(trial: Trial, copier: Copier) -> None:
    original = trial.used(trial.new())
    twin = trial.keep(copier(original))
    before = host_copies(tensors(original))
    trial.rollout(twin, seed_=1)
    trial.expect_same("running the clone changed the original's", tensors(original), before)
    if trial.problems:
        trial.problems.append('Transform.clone() shares tensors: override it, or skip "copy.clone" if that is meant')


def _copies(copiers: Mapping[str, Copier]) -> dict[str, Scenario]:
    return {
        f"copy.{name}{'' if used else '_fresh'}": functools.partial(_copy, copier=copier, used=used)
        for name, copier in copiers.items()
        for used in (False, True)
    }


_COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda thing: pickle.loads(cloudpickle.dumps(thing))}
_MOVES_AND_LOADS: dict[str, Scenario] = {
    "move.fresh": lambda t: t.move(t.new(), t.device),
    "move.used": lambda t: t.move(t.used(t.new()), t.device),
    "move.back": lambda t: t.move(t.used(t.new().to(t.device)), CPU),
    "load.fresh": lambda t: _load(t, t.new(), t.new().to(t.device), from_file=True),
    "load.into_fresh": lambda t: _load(t, t.used(t.new()), t.new().to(t.device), from_file=True),
    "load.rollback": lambda t: _load(t, t.new(), t.used(t.new()), from_file=True),
    "load.live": lambda t: _load(t, t.used(t.new()), t.used(t.new(), seed_=1)),
    "load.live_into_fresh": lambda t: _load(t, t.used(t.new()), t.new()),
    "load.from_device": lambda t: _load(t, t.used(t.new().to(t.device)), t.new()),
    "load.resume": _resume,
    "load.inside_module": _load_inside_module,
}


class _Drift(EnvBase):
    """A point that the action pushes around."""

    def __init__(self) -> None:
        super().__init__(device=CPU)
        self.observation_spec = Composite(observation=Unbounded((3,)))
        self.action_spec = Bounded(-1.0, 1.0, (2,))
        self.reward_spec = Unbounded((1,))
        self._set_seed(0)

    def _set_seed(self, seed: int | None) -> None:
        self.position = [float(seed or 0) + offset for offset in (0.5, -1.0, 2.0)]

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        return TensorDict(observation=torch.tensor(self.position), device=self.device)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        push = [*tensordict["action"].tolist(), 1.0]
        self.position = [0.9 * value + step for value, step in zip(self.position, push, strict=True)]
        done = torch.zeros(1, dtype=torch.bool)
        return self._reset(None).update({"reward": torch.tensor(self.position[:1]), "done": done})

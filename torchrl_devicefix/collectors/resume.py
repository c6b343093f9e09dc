"""A Collector's state holds its running episodes, so that a resumed run is the same run."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import ParallelEnv, SerialEnv

from torchrl_devicefix.collectors import run_state
from torchrl_devicefix.collectors.mask_keys import mask_keys, with_masks_of
from torchrl_devicefix.state import envelope, pending_trajectories, resume_warning
from torchrl_devicefix.state.env_snapshot import obstacles, restore_env, snapshot_env
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.seeds import IS_ANOTHER_RUN
from torchrl_devicefix.state.stateful import YES, guard, guard_attributes, load_parts, save_parts
from torchrl_devicefix.state.streams import bookmark, note_seeding, note_setting
from torchrl_devicefix.state.transaction import held_to_the_end, on_failure, on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix, fix_function
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.interruption import between_batches, collecting_thread
from torchrl_devicefix.workers.nesting import layers

FIX = Fix(
    "collectors.resume",
    "A resumed collector replays its first episodes and mixes the frames of two; a failed load changes it.",
    remedy="It goes on with the unbroken run's transitions, and loads whole or not at all.",
)
COUNTERS = ("frames", "iter")
# Plain values on the instance.
_NEEDS_RESET = "_needs_reset_after_load"
_AT_CLOSE = "_env_state_at_close"
_IN_A_BATCH = "_is_within_a_batch"  # also after one that an error or Ctrl-C has cut short
_WITHIN_A_BATCH = "the collector was saved in the middle of a batch, or after its last step. Save between two batches."
_STARTED = "the collector was saved while start() ran. Save after async_shutdown()."

fix_function(FIX, "_manual_seed_impl", torch.random)(note_seeding)
fix_function(FIX, "set_rng_state", torch, torch.random)(note_setting)


class CollectorResume(Collector):
    _undoes_failed_loads = adds(FIX)(YES)

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> OrderedDict:
        at_close = self.__dict__.get(_AT_CLOSE)
        with shadowed(self.env, state_dict=OrderedDict) if at_close else contextlib.nullcontext():
            state = upstream()
        if at_close and "state_dict" in at_close:
            state["env_state_dict"] = at_close["state_dict"]
        state["env_state_dict"] = copy_state(state["env_state_dict"], device=None)  # steps change frames in place
        reasons = [] if collecting_thread(self) is None else [_STARTED]

        def record() -> dict[str, Any]:
            own = _record(self, at_close["snapshot"] if at_close else snapshot_env(self.env))
            reasons.extend(_obstacles(own))
            return own

        if not reasons:
            envelope.add_record(state, record, "The running episode is left out of the collector's state")
        if self.worker_idx is None:
            resume_warning.warn_at_save(self, reasons)
        elif reasons and envelope.KEY in state:  # for the main process to say
            state[envelope.KEY]["reason"] = " ".join(reasons)
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: OrderedDict, **kwargs: Any) -> None:
        strict, has_weights = kwargs.get("strict", True), hasattr(self, "_policy_w_state_dict")
        required = ("env_state_dict", "policy_state_dict")[: 1 + has_weights] if strict else ()
        record = with_masks_of(self.policy, envelope.read_record(state_dict, "collector", *required, *COUNTERS) or {})
        if not has_weights and strict and state_dict.get("policy_state_dict"):
            raise ValueError("Underlying policy does not have state_dict to load policy_state_dict into.")
        with transaction():
            if "env" not in vars(self):  # it has been shut down, as at the end of a trainer's train()
                return _load_policies(self, state_dict, record, kwargs)
            with held_to_the_end(between_batches(self)):
                _load(self, upstream, state_dict, record, kwargs)

    @fix(FIX)
    def rollout(self, upstream: Upstream) -> TensorDictBase:
        with within_a_batch(self):
            return upstream()

    @fix(FIX)
    def _postproc(self, upstream: Upstream, tensordict_out: TensorDictBase) -> TensorDictBase:
        batch = upstream(tensordict_out)
        pending_trajectories.hand_back(self, batch)
        return batch

    @fix(FIX)
    def reset(self, upstream: Upstream, index: Any = None, **kwargs: Any) -> None:
        if index is None:
            self.__dict__.pop(_NEEDS_RESET, None)
            self.__dict__.pop(_IN_A_BATCH, None)
            pending_trajectories.forget(self)
        pending_trajectories.hand_back(self, getattr(self, "_final_rollout", self._carrier))  # the reset may drop some
        finish_loading(self)
        upstream(index, **kwargs)

    @fix(FIX)
    def _increment_frames(self, upstream: Upstream, numel: int) -> bool:
        # After its last batch the collector closes the env, and only then does a trainer save.
        if self._frames + numel >= self.total_frames and _loses_state_on_close(self.env):
            with contextlib.suppress(Exception):  # a run that never saves must not fail here; state_dict() will
                at_close = {"snapshot": snapshot_env(self.env)}
                if isinstance(self.env, SerialEnv | ParallelEnv):
                    at_close["state_dict"] = copy_state(self.env.state_dict(), device=None)
                self.__dict__[_AT_CLOSE] = at_close
        return upstream(numel)

    @adds(FIX)
    def _resumes_mid_episode(self) -> bool:
        """After a load: whether the saved episodes go on."""
        return vars(self).get(_NEEDS_RESET) is None


@contextlib.contextmanager
def within_a_batch(collector: Any) -> Iterator[None]:
    """Until the block ends well, the env may be a step ahead of the collector's next input."""
    own, hook = vars(collector), collector.pre_collect_hook

    def before_the_first_step() -> None:
        own[_IN_A_BATCH] = was_cut_short
        hook()
        own[_IN_A_BATCH] = True

    was_cut_short, own[_IN_A_BATCH] = own.get(_IN_A_BATCH, False), True
    finish_loading(collector)
    with contextlib.nullcontext() if hook is None else shadowed(collector, _pre_collect_hook=before_the_first_step):
        yield
    own[_IN_A_BATCH] = False


def finish_loading(collector: Any) -> None:
    """Do what a load leaves to the next batch. A reset at load time would alter the loaded running statistics."""
    vars(collector).pop(_AT_CLOSE, None)
    run_state.Streams(collector).take_effect()
    if vars(collector).pop(_NEEDS_RESET, False):
        with torch.no_grad():
            carrier = collector.env.reset()
        if collector._carrier_has_no_device:
            carrier.clear_device_()
        collector._carrier = carrier.update(collector._carrier.select("collector", strict=False))


def _loses_state_on_close(env: Any) -> bool:
    *_, base = layers(env)
    can_save = isinstance(base, SerialEnv | ParallelEnv) or hasattr(type(base), "get_simulation_state")
    return can_save and not env.is_closed


def _record(collector: Any, env: Mapping[str, Any]) -> dict[str, Any]:
    is_within = vars(collector).get(_IN_A_BATCH) or "next" in collector._carrier
    has_episode = not (is_within or vars(collector).get(_NEEDS_RESET) or obstacles(env))
    return {
        "env": env,
        "worker": collector.worker_idx or 0,
        "mask_keys": mask_keys(collector.policy),
        "original_policy": run_state.OriginalPolicy(collector).state_dict(),
        **save_parts(run_state.stream_parts(collector)),
        **(save_parts(run_state.episode_parts(collector)) if has_episode else {}),
        "is_within_a_batch": bool(is_within),
    }


def _obstacles(record: Mapping[str, Any]) -> list[str]:
    return obstacles(record["env"]) or ([_WITHIN_A_BATCH] if record.get("is_within_a_batch") else [])


def _load(
    collector: Any, upstream: Upstream, state: Mapping[str, Any], record: dict[str, Any], options: dict[str, Any]
) -> None:
    own = vars(collector)
    on_failure(bookmark())
    run_state.guard_counters(collector)
    guard_attributes(collector, _NEEDS_RESET, _AT_CLOSE, _IN_A_BATCH, IS_ANOTHER_RUN, run_state.DEFERRED_STREAMS)
    pending_trajectories.forget(collector)
    is_clean = (
        not (own.get(_NEEDS_RESET) or own.get(_IN_A_BATCH)) and collector._progress_state_dict()["stepped_frames"] == 0
    )

    # Cluster collectors hand one state to all their workers, of which only one can be the run that was saved.
    same_run = collector.worker_idx in (None, record.get("worker", collector.worker_idx))
    env_state = state.get("env_state_dict")
    snapshot = None if env_state is None else record.get("env")
    outcome = restore_env(collector.env, snapshot, env_state, same_run, **options)
    exact = outcome.resumed and record.get("carrier") is not None
    _load_stocks_rest(collector, upstream, state, options, new_ids=not exact)
    load_parts({"original_policy": run_state.OriginalPolicy(collector, options.get("strict", True))}, record)

    for name in (_NEEDS_RESET, _AT_CLOSE, _IN_A_BATCH, run_state.DEFERRED_STREAMS):
        own.pop(name, None)
    own[IS_ANOTHER_RUN] = outcome.another_run
    if snapshot is not None and not outcome.another_run:  # also in a new episode, or the policy's noise would repeat
        load_parts(run_state.stream_parts(collector), record)
        on_success(changed_results, FIX)
    if exact:
        load_parts(run_state.episode_parts(collector), record)
    else:  # a collector that has not stepped is at a clean episode's start, unless the load has touched its env
        own[_NEEDS_RESET] = outcome.touched or not is_clean
    if snapshot is None and env_state is not None:
        resume_warning.warn(
            "The env starts a new episode, and may replay earlier ones: the state holds no simulation. To resume "
            "exactly, save with torchrl_devicefix imported, and not while start() runs."
        )
    elif snapshot is not None and outcome.resumed and not exact and not obstacles(snapshot):
        reason = _WITHIN_A_BATCH if record.get("is_within_a_batch", True) else "the saved run was about to start one."
        resume_warning.warn(f"The env starts a new episode: {reason}")


def _load_policies(collector: Any, state: Mapping[str, Any], record: dict[str, Any], options: dict[str, Any]) -> None:
    if "policy_state_dict" in state and hasattr(collector, "_policy_w_state_dict"):
        guard(collector._policy_w_state_dict)
        collector._policy_w_state_dict.load_state_dict(state["policy_state_dict"], **options)
    load_parts({"original_policy": run_state.OriginalPolicy(collector, options.get("strict", True))}, record)


def _load_stocks_rest(
    collector: Any, upstream: Upstream, state: Mapping[str, Any], options: Mapping[str, Any], new_ids: bool
) -> None:
    """Have upstream load the policy and the counters."""
    state = {**state, **{name: int(state[name]) for name in COUNTERS}}
    steering: dict[str, Any] = {"track_traj_ids": collector.track_traj_ids and new_ids}
    guard(getattr(collector, "_policy_w_state_dict", None))
    if not hasattr(collector, "_policy_w_state_dict"):  # upstream insists on one
        steering["_policy_w_state_dict"], state["policy_state_dict"] = torch.nn.Module(), {}
    if not new_ids and state.get("traj_pool") is not None:
        collector._traj_pool.load_state_dict(state["traj_pool"])
    collector._carrier = collector._carrier.copy()
    with shadowed(collector, **steering), shadowed(collector.env, load_state_dict=lambda *_, **__: None):
        upstream(state, **options)

"""TD3Trainer anneals its exploration module by the frames that it collects, as DQNTrainer does."""

from __future__ import annotations

from typing import Any

from torch import nn
from torchrl.trainers.algorithms import TD3Trainer

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "trainers.annealing",
    "TD3Trainer never anneals its exploration module.",
    remedy="It steps the module by the collected frames, unless a hook of yours does.",
    after="torchrl.trainers.algorithms",
)
# On the trainer: the frames and the schedule's values after the last batch, and whether the trainer annealed that one.
# It is set when training starts, so a checkpoint needs none of it.
_SEEN = "_annealed_until"


class _TD3Annealing(TD3Trainer):
    @fix(FIX)
    def _setup_hook(self, upstream: Upstream) -> None:
        upstream()
        _note(self, annealed=len(self._post_steps_ops) <= (self.learner_backend == "local"))

    @fix(FIX)
    def _post_steps_hook(self, upstream: Upstream) -> None:
        # The first of these hooks sends the module to the collector. Any other may be the user's own annealing.
        if _SEEN not in vars(self):
            return upstream()
        if vars(self)[_SEEN][2]:
            _anneal(self)
        upstream()
        if _anneal(self) and self.learner_backend == "local":
            send, options = self._post_steps_ops[0]
            send(**options)

    @fix(FIX)
    def _execution_weight_publication(self, upstream: Upstream) -> Any:
        if _SEEN in vars(self) and vars(self)[_SEEN][2]:
            _anneal(self)
        return upstream()


def _schedules(module: object) -> list[Any]:
    if callable(getattr(type(module), "step", None)):
        return [module]
    children = module.children() if isinstance(module, nn.Module) else ()
    return [schedule for child in children for schedule in _schedules(child)]


def _values(trainer: Any) -> list[Any]:
    modules = filter(lambda module: isinstance(module, nn.Module), _schedules(trainer.exploration_module))
    return [buffer.item() for module in modules for buffer in module.buffers(recurse=False) if buffer.numel() == 1]


def _note(trainer: Any, annealed: bool) -> None:
    vars(trainer)[_SEEN] = (trainer.collected_frames, _values(trainer), annealed)


def _anneal(trainer: Any) -> bool:
    """Catch up with the collected frames, unless someone else has changed the module since the last batch."""
    frames, values, _ = vars(trainer)[_SEEN]
    if values != _values(trainer):
        _note(trainer, annealed=False)
        return False
    schedules = _schedules(trainer.exploration_module)
    if not schedules or trainer.collected_frames <= frames:
        return False
    for schedule in schedules:
        schedule.step(trainer.collected_frames - frames)
    changed_results(FIX)
    _note(trainer, annealed=True)
    return True

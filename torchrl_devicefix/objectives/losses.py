"""A drop-in subclass for each loss. ``LossModule`` carries what they have in common."""

import functools
from typing import Any

import torch
import torchrl.objectives as stock
from torchrl.objectives import deprecated

from torchrl_devicefix.objectives import (
    applying,
    copying,
    discount,
    distributed,
    forward,
    frozen,
    half_targets,
    lazy_critics,
    loading,
    looping,
    meta,
    modes,
    moving,
    optimizers,
    uncompiled,
)


class LossModule(
    uncompiled.LoadsCompiledOrNot,
    half_targets.KeepsPreciseTargets,
    optimizers.TakesOptimizersAlong,
    moving.MovesWhole,
    loading.Loads,
    copying.Copies,
    meta.LivesOnMeta,
    modes.SwitchesModes,
    applying.PassesFunctionsOn,
    looping.SeparatesStatistics,
    frozen.KeepsFrozenMembers,
    distributed.SharesAcrossRanks,
):
    """A base for your own loss that survives moves, casts, copies and loads, with the swap on or off."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(f"{__package__}."):
            _own_key_lists(cls)
            _keep_discounts(cls)


def _own_key_lists(drop_in: type) -> None:
    """``select_out_keys`` needs properties, which tensordict makes only of a class's own key lists."""
    for name in ("in_keys", "out_keys"):
        if isinstance(keys := getattr(drop_in, name), list | tuple):
            setattr(drop_in, name, list(keys))


def _keep_discounts(drop_in: Any) -> None:
    """A loss makes one of torchrl's own estimators, which have no fixes while the swap is off."""

    @functools.wraps(drop_in.make_value_estimator)
    def make_value_estimator(self: Any, *args: Any, **kwargs: Any) -> Any:
        make = super(drop_in, self).make_value_estimator
        if torch.compiler.is_compiling():
            return make(*args, **kwargs)
        with discount.ExactScalars(off_meta=True):
            return make(*args, **kwargs)

    make_value_estimator.__module__ = drop_in.__module__
    make_value_estimator.__qualname__ = f"{drop_in.__qualname__}.make_value_estimator"
    drop_in.make_value_estimator = make_value_estimator


class A2CLoss(lazy_critics.A2CCritic, LossModule):
    pass


class ACTLoss(stock.ACTLoss, LossModule):
    pass


class BCLoss(stock.BCLoss, LossModule):
    pass


class CQLLoss(stock.CQLLoss, LossModule):
    pass


class CrossQLoss(uncompiled.CrossQLoadsCompiledOrNot, loading.CrossQLoads, modes.CrossQModes, LossModule):
    pass


class DDPGLoss(meta.DDPGOnMeta, LossModule):
    pass


class DQNLoss(stock.DQNLoss, LossModule):
    pass


class DTLoss(stock.DTLoss, LossModule):
    pass


class DiffusionBCLoss(stock.DiffusionBCLoss, LossModule):
    pass


class DiscreteCQLLoss(stock.DiscreteCQLLoss, LossModule):
    pass


class DiscreteSACLoss(stock.DiscreteSACLoss, LossModule):
    pass


class DistributionalDQNLoss(forward.DistributionalDQNForward, discount.DistributionalDQNDiscount, LossModule):
    pass


class DreamerActorLoss(stock.DreamerActorLoss, LossModule):
    pass


class DreamerModelLoss(stock.DreamerModelLoss, LossModule):
    pass


class DreamerV3ActorLoss(discount.DreamerV3ActorDiscount, LossModule):
    pass


class DreamerV3Loss(stock.DreamerV3Loss, LossModule):
    pass


class DreamerV3ModelLoss(forward.DreamerV3ModelForward, LossModule):
    pass


class DreamerV3ValueLoss(discount.DreamerV3ValueDiscount, LossModule):
    pass


class DreamerValueLoss(discount.DreamerValueDiscount, LossModule):
    pass


class ExponentialQuadraticCost(forward.ExponentialQuadraticForward, LossModule):
    pass


class FQLLoss(stock.FQLLoss, LossModule):
    pass


class GAILLoss(forward.GAILForward, LossModule):
    pass


class IQLLoss(stock.IQLLoss, LossModule):
    pass


class DiscreteIQLLoss(stock.DiscreteIQLLoss, IQLLoss):
    pass


class OnlineDTLoss(stock.OnlineDTLoss, LossModule):
    pass


class PPOLoss(meta.PPOOnMeta, lazy_critics.PPOCritic, LossModule):
    pass


class ClipPPOLoss(lazy_critics.ClipPPOCritic, PPOLoss):
    pass


class KLPENPPOLoss(lazy_critics.KLPENPPOCritic, PPOLoss):
    pass


class MAPPOLoss(stock.MAPPOLoss, ClipPPOLoss):
    pass


class IPPOLoss(stock.IPPOLoss, MAPPOLoss):
    pass


class QMixerLoss(stock.QMixerLoss, LossModule):
    pass


class REDQLoss(stock.REDQLoss, LossModule):
    pass


class REDQLoss_deprecated(deprecated.REDQLoss_deprecated, LossModule):
    pass


class DoubleREDQLoss_deprecated(deprecated.DoubleREDQLoss_deprecated, REDQLoss_deprecated):
    pass


class RNDLoss(forward.RNDForward, LossModule):
    pass


class ReinforceLoss(lazy_critics.ReinforceCritic, LossModule):
    pass


class SACLoss(uncompiled.SACLoadsCompiledOrNot, loading.SACLoads, LossModule):
    pass


class TQCLoss(stock.TQCLoss, SACLoss):
    pass


class TD3BCLoss(meta.TD3BCOnMeta, LossModule):
    pass


class TD3Loss(meta.TD3OnMeta, LossModule):
    pass


class TdMpc2Loss(discount.TdMpc2Discount, LossModule):
    pass


class TransitiveQLoss(stock.TransitiveQLoss, LossModule):
    pass


class WorldModelLoss(forward.WorldModelForward, LossModule):
    pass

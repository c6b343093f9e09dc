"""Drop-in subclasses for the losses of ``torchrl.objectives.llm``."""

import torchrl.objectives.llm as stock

from torchrl_devicefix.objectives.losses import LossModule


class GRPOLoss(stock.GRPOLoss, LossModule):
    pass


class DAPO(stock.DAPO, GRPOLoss):
    pass


class CISPOLoss(stock.CISPOLoss, GRPOLoss):
    pass


class DistillationLoss(stock.DistillationLoss, LossModule):
    pass


class RewardModelLoss(stock.RewardModelLoss, LossModule):
    pass


class SFTLoss(stock.SFTLoss, LossModule):
    pass

"""Drop-in exploration modules. They carry their fixes with the swap off."""

from torchrl_devicefix.modules import action_device, annealing, given_spec, specs


class EGreedyModule(
    specs.EGreedySpecs, given_spec.EGreedyGivenSpec, action_device.EGreedyDevice, annealing.EGreedyAnnealing
):
    """``torchrl.modules.EGreedyModule`` that works on the action's device and anneals exactly."""


class AdditiveGaussianModule(specs.GaussianSpecs, action_device.GaussianDevice, annealing.GaussianAnnealing):
    """``torchrl.modules.AdditiveGaussianModule`` that works on the action's device and anneals exactly."""


class OrnsteinUhlenbeckProcessModule(
    specs.OrnsteinUhlenbeckSpecs,
    given_spec.OrnsteinUhlenbeckGivenSpec,
    action_device.OrnsteinUhlenbeckDevice,
    annealing.OrnsteinUhlenbeckAnnealing,
):
    """``torchrl.modules.OrnsteinUhlenbeckProcessModule`` that works on the action's device and anneals exactly."""

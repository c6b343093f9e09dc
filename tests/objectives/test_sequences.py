"""No sequence of moves, casts, copies and loads changes how a loss trains."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.objectives import zoo
from torchrl_devicefix.testing.loss_trial import Trial

CPU, META = torch.device("cpu"), torch.device("meta")
# Each takes the trial, a function that gives another one with the same training so far, and the second device.
STEPS = {
    "to the device": lambda trial, twin, device: trial.to(device),
    "to the CPU in a parent": lambda trial, twin, device: trial.to(CPU, through_parent=True),
    "double": lambda trial, twin, device: trial.to(torch.float64),
    "float": lambda trial, twin, device: trial.to(torch.float32),
    "deepcopy": lambda trial, twin, device: trial.deep_copy(),
    "pickle": lambda trial, twin, device: trial.pickled(),
    "load": lambda trial, twin, device: trial.load(twin(), through_parent=True),
    "assign": lambda trial, twin, device: trial.load(twin().to(device), assign=True),
    "meta and to_empty": lambda trial, twin, device: trial.to(META).to_empty(device).load(twin()),
    "meta and assign": lambda trial, twin, device: trial.to(META).load(twin(), assign=True),
    "pickle on meta": lambda trial, twin, device: trial.to(META).pickled().load(twin().to(device), assign=True),
    "update": lambda trial, twin, device: trial.update(),
}
LOSSES = [
    "SACLoss",
    "TD3Loss",
    "DDPGLoss",
    "ClipPPOLoss",
    "DiscreteCQLLoss",
    "REDQLoss",
    "QMixerLoss",
    "A2CLoss/vtrace",
]


@settings(max_examples=20)
@given(name=st.sampled_from(LOSSES), steps=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=6))
def test_any_sequence_trains_like_the_cpu_twin(accelerator, name, steps):
    updates = 0

    def twin():
        trial = Trial(zoo.factory(name), zoo.batch_for(name))
        for _ in range(updates):
            trial.update()
        return trial

    trial = twin()
    for step in steps:
        trial = STEPS[step](trial, twin, accelerator)
        updates += step == "update"
    assert trial.differences(twin().outcome()) == []

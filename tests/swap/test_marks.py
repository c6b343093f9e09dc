"""Fixes are named where stock gives other results, and only there."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import OneHot
from torchrl.modules import BatchRenorm1d, EGreedyModule, QValueActor, reset_noise
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate

from tests.processes import python
from tests.swap.test_effects import changed_by

pytestmark = pytest.mark.filterwarnings("ignore")


def learn(layer, updater=lambda loss: SoftUpdate(loss, tau=0.1), then=lambda loss: None):
    actor = QValueActor(nn.Sequential(nn.Linear(2, 2), layer), in_keys=["observation"], spec=OneHot(2))
    loss = DQNLoss(actor, action_space="one_hot")
    update = updater(loss)
    for _ in range(3):
        actor(TensorDict(observation=torch.rand(4, 2), batch_size=[4]))
        update.step()
    loss.eval(), loss.train()
    then(loss)


def hard(loss):
    return HardUpdate(loss, value_network_update_interval=1)


def renormalise(batches):
    layer = BatchRenorm1d(2, warmup_steps=4)
    [layer(torch.rand(3, 2)) for _ in range(batches)]


def anneal(steps):
    module = EGreedyModule(OneHot(2), eps_init=1.0, eps_end=0.0, annealing_num_steps=steps)
    [module.step(2) for _ in range(20)]


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda: learn(nn.ReLU()), set()),
        (lambda: learn(nn.ReLU(), hard, lambda loss: loss.double()), set()),
        (lambda: learn(nn.Dropout()), {"losses.mode"}),
        (lambda: learn(nn.BatchNorm1d(2)), {"losses.mode", "losses.target_buffers"}),
        (lambda: learn(nn.BatchNorm1d(2), hard), {"losses.mode", "losses.target_buffers"}),
        (lambda: learn(nn.ReLU(), then=lambda loss: loss.apply(reset_noise)), {"losses.apply"}),
        (lambda: renormalise(4), set()),
        (lambda: renormalise(9), {"modules.batch_renorm"}),
        (lambda: anneal(16), set()),
        (lambda: anneal(1000), {"exploration.annealing"}),
    ],
)
def test_what_a_run_names(work, expected):
    assert changed_by(work) == expected


def test_run_reports_a_spawned_workers_fixes_after_an_error(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "from torchrl_devicefix.swap import changed_results\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=changed_results, args=('gym.copies',)).start()\n"
        "    raise ValueError\n"
    )
    done = python("-m", "torchrl_devicefix", "run", "--report", script, check=False, TMPDIR=str(tmp_path))
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("  gym.copies  A deep copy")
    assert [file.name for file in tmp_path.iterdir()] == ["train.py"]

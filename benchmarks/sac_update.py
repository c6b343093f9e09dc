"""What the loss fixes cost in a SAC update: time, memory and graph breaks, against stock in the same run.

python benchmarks/sac_update.py [--device cpu] [--width 256] [--batch 256]
"""

import argparse
import contextlib
import functools
import warnings
from collections.abc import Callable

import torch
import torch._dynamo
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from timing import stock, stock_and_plugin
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_devicefix.devices.backends import wait_for

OBSERVATIONS, ACTIONS = 24, 6


def make_update(device: torch.device, width: int, rows: int) -> Callable[[], None]:
    """Build a loss on the CPU, move it, and return its update: forward, backward, Adam and the targets."""
    torch.manual_seed(0)
    net = nn.Sequential(MLP(OBSERVATIONS, 2 * ACTIONS, num_cells=[width, width]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (ACTIONS,)),
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(MLP(OBSERVATIONS + ACTIONS, 1, num_cells=[width, width]), ["observation", "action"])
    loss = SACLoss(actor, critic)
    loss.make_value_estimator()
    updater = SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.to(device).parameters())
    done = torch.zeros(rows, 1, dtype=torch.bool)
    after = {"observation": torch.randn(rows, OBSERVATIONS), "reward": torch.randn(rows, 1), "done": done}
    batch = TensorDict(observation=torch.randn(rows, OBSERVATIONS), action=torch.rand(rows, ACTIONS), next=after)
    batch = batch.auto_batch_size_(1).to(device)

    def update() -> None:
        terms = loss(batch.copy())
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()

    return update


def repeated(make: Callable[[], Callable[[], None]], device: torch.device, times: int) -> Callable[[], None]:
    update = make()

    def run() -> None:
        for _ in range(times):
            update()
        wait_for(device)

    return run


def peak_bytes(make: Callable[[], Callable[[], None]]) -> int:
    """The most tensor memory in use, from building the loss to the end of its third update."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        update = make()
        for _ in range(3):
            update()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    in_use = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        in_use += event.nbytes()
        peak = max(peak, in_use)
    return peak


def graph_breaks(make: Callable[[], Callable[[], None]]) -> tuple[int, int]:
    """The numbers of graphs and of breaks when the whole update is compiled."""
    update = make()
    update()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.compile(update, backend="eager")()
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=256)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    make = functools.partial(make_update, args.device, args.width, args.batch)
    tiny = functools.partial(make_update, args.device, 8, 8)

    for name, maker, times in ((f"width {args.width}, batch {args.batch}", make, 3), ("width 8, batch 8", tiny, 5)):
        before, after = stock_and_plugin(functools.partial(repeated, maker, args.device, times), rounds=61)
        milliseconds = f"stock {1e3 * before / times:.2f} ms, plugin {1e3 * after / times:.2f} ms"
        print(f"update, {name}: {milliseconds}, {before / after:.2f}x")
    for name, context in (("stock", stock), ("plugin", contextlib.nullcontext)):
        with context():
            peak, (graphs, breaks) = peak_bytes(make), graph_breaks(tiny)
        print(f"{name}: peak {peak / 2**20:.2f} MiB, {graphs} graphs, {breaks} graph breaks")


if __name__ == "__main__":
    main()

"""Time `step(n)` of the exploration modules, on stock and with the plugin: python benchmarks/annealing.py"""

import functools

from timing import Work, stock_and_plugin
from torchrl.data import Bounded
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule


def annealing(module_class: type, frames: int, calls: int) -> Work:
    module = module_class(Bounded(-1, 1, (6,)), annealing_num_steps=10_000_000)

    def work() -> None:
        for _ in range(calls):
            module.step(frames)

    return work


def main() -> None:
    print(f"{'module':32}{'n':>6}{'stock µs':>12}{'plugin µs':>12}{'ratio':>9}")
    for module_class in (EGreedyModule, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule):
        for frames, calls in ((1, 2000), (1000, 20)):
            seconds = stock_and_plugin(functools.partial(annealing, module_class, frames, calls))
            stock, plugin = (1e6 * total / calls for total in seconds)
            print(f"{module_class.__name__:32}{frames:6}{stock:12.1f}{plugin:12.1f}{stock / plugin:8.1f}x")


if __name__ == "__main__":
    main()

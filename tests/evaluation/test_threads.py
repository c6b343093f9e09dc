"""Evaluation in one thread and collection in another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import set_interaction_type
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

from tests.evaluation.toys import linear, return_of
from tests.stock import stock_torchrl
from tests.trainers.recorder.toys import Walk, transformed

RANDOM, DETERMINISTIC, MODE = ExplorationType.RANDOM, ExplorationType.DETERMINISTIC, ExplorationType.MODE


class Witness(nn.Module):
    """Makes one step of each thread overlap, and notes what it sees meanwhile."""

    def __init__(self):
        super().__init__()
        seen, self.armed, self.both = {}, threading.Event(), threading.Barrier(2)
        self.seen = lambda: seen  # a copy of the policy shares it

    def forward(self, x):
        role = "evaluation" if threading.current_thread() is threading.main_thread() else "collection"
        if self.armed.is_set() and role not in self.seen() and exploration_type() is not None:
            self.both.wait(30)
            self.seen()[role] = (exploration_type(), self.training)
            self.both.wait(30)
        return x


@pytest.mark.fixes("exploration.per_thread", "recorder.evaluation", "evaluator.evaluation")
@pytest.mark.parametrize("way", ["recorder", "per_env"])
def test_a_collector_on_the_same_policy_keeps_its_mode_and_its_noise(way):
    policy = linear(0.0, 0.0, witness := Witness())
    collector = Collector(Walk(), policy, frames_per_batch=2)
    witness.armed.set()
    thread = threading.Thread(target=collector.next)
    thread.start()
    while not witness.both.n_waiting:
        thread.join(0.001)
    return_of(way, transformed(), policy)
    thread.join()
    assert witness.seen() == {"collection": (RANDOM, True), "evaluation": (DETERMINISTIC, False)}


@pytest.mark.fixes("exploration.per_thread")
def test_blocks_that_cross_leave_no_type_behind():
    first, second = set_exploration_type(RANDOM), set_exploration_type(DETERMINISTIC)
    with set_exploration_type(None), ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
        assert one.submit(exploration_type).result() is None


@given(st.lists(st.none() | st.tuples(st.sampled_from([RANDOM, MODE, None]), st.booleans()), max_size=8))
def test_a_thread_that_sets_no_type_sees_what_it_does_on_stock(operations):
    def views():
        blocks, seen = [], []
        with ThreadPoolExecutor(1) as bystander:
            for operation in [*operations, *[None] * len(operations)]:
                if operation:
                    blocks.append(set_interaction_type(operation[0], thread_local=operation[1]))
                    blocks[-1].__enter__()
                elif blocks:
                    blocks.pop().__exit__(None, None, None)
                seen.append((exploration_type(), bystander.submit(exploration_type).result()))
        return seen

    with stock_torchrl():
        expected = views()
    assert views() == expected


def test_compiled_code_sets_and_reads_the_type():
    @torch.compile(fullgraph=True, backend="eager")
    def signs(x):
        with set_exploration_type(MODE):
            inner = x + (exploration_type() is MODE)
        return inner, x + (exploration_type() is RANDOM)

    with set_exploration_type(RANDOM):
        assert signs(torch.zeros(())) == (1, 1)
        assert exploration_type() is RANDOM
    torch.compiler.reset()  # on stock too, the compiled code does not check the type that it was made under
    assert signs(torch.zeros(())) == (1, 0)
    assert exploration_type() is None


def test_a_decorated_function_compiles():
    @set_exploration_type(MODE)
    def sign(x):
        return x + (exploration_type() is MODE)

    assert torch.compile(sign, fullgraph=True, backend="eager")(torch.zeros(())) == 1

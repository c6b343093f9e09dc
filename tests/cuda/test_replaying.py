"""Replayed calls under CUDA's rules."""

import pytest
import torch
from hypothesis import Phase, given, settings
from tensordict.nn import CudaGraphModule

from tests.replaying import runs


@pytest.mark.parametrize("algorithm", runs.ALGORITHMS)
def test_a_loss_and_its_backward_pass_are_replayed(algorithm):
    with runs.eagerly():
        run = runs.Run(algorithm, "cuda")
        run.update(6)
        assert runs.is_fused(run.loss)


@pytest.mark.parametrize("algorithm", runs.ALGORITHMS)
def test_a_replay_waits_for_nothing(algorithm):
    with runs.eagerly():
        run = runs.Run(algorithm, "cuda")
        run.update(6)
        batch, before = run.batch(), runs.replays(run.loss)
        torch.cuda.set_sync_debug_mode("error")
        try:
            sum(runs.terms_of(run.loss, batch).values()).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert runs.replays(run.loss) == before + 1


@settings(max_examples=4, phases=[Phase.generate])
@given(runs.scripts)
def test_sequences(script):
    runs.assert_as_without_replaying(*script, "cuda", runs.without_replaying)


@pytest.mark.filterwarnings("ignore")
def test_a_cuda_graph_captures_the_call_itself():
    with runs.eagerly(), torch.no_grad():
        run = runs.Run("DQN", "cuda")
        graphed = CudaGraphModule(lambda batch: run.loss(batch), warmup=6, in_keys=[], out_keys=[])
        for _ in range(9):
            batch = run.batch()
            assert torch.equal(graphed(batch.clone())["loss"], run.loss(batch.clone())["loss"])
    assert runs.replays(run.loss)

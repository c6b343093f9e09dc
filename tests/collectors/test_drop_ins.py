import inspect

import pytest
import torchrl.collectors

from tests.collectors.builders import assert_same, collector_of, counted, gaussian_policy, stacked
from tests.collectors.test_multi_process import IDS
from tests.collectors.test_resume import check_resumes, take
from tests.stock import stock_torchrl
from torchrl_devicefix.collectors import drop_ins

NAMES = ["Collector", "MultiCollector", "MultiSyncCollector", "MultiAsyncCollector", "AsyncCollector"]


@pytest.mark.parametrize("name", NAMES)
def test_names_and_signatures_are_upstreams(name):
    ours, theirs = getattr(drop_ins, name), getattr(torchrl.collectors, name)
    assert issubclass(ours, theirs) and ours.__name__ == name
    assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__)


def test_the_collector_carries_its_fixes_with_the_swap_off(accelerator):
    def make(seed):
        policy = gaussian_policy(4).to(accelerator)
        return collector_of(stacked(), policy, seed, kind=drop_ins.Collector, storing_device="cpu")

    with stock_torchrl():
        check_resumes(make)


@pytest.mark.filterwarnings("ignore")
def test_a_backend_gives_a_drop_in_whose_workers_carry_the_fixes(sim, served):
    with stock_torchrl():
        collector = drop_ins.Collector(counted, num_collectors=2, sync=True, frames_per_batch=8, device=sim)
        try:
            assert type(collector) is drop_ins.MultiSyncCollector
            batches = iter(collector)
            next(batches)
            state, expected = collector.state_dict(), take(batches)
            collector.load_state_dict(state)
            assert_same(take(batches), expected, ignore=IDS)
        finally:
            collector.shutdown()


def test_bad_backend_arguments_get_upstreams_errors():
    assert type(drop_ins.Collector([counted], backend="direct", frames_per_batch=2)) is drop_ins.Collector
    with pytest.raises(ValueError, match="positive integer"):
        drop_ins.Collector(counted, num_collectors=0, frames_per_batch=2)


def test_a_collector_outlives_a_switch_in_either_direction():
    with stock_torchrl():
        early, reference = collector_of(counted()), collector_of(counted())
    late = collector_of(counted())
    late.load_state_dict(early.state_dict())
    with stock_torchrl():
        assert take(late, 1)[0].shape == take(reference, 1)[0].shape == (8,)

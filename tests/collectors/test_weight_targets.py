import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import MultiSyncCollector, VanillaWeightUpdater
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

from tests.collectors.builders import collector_of, counted
from tests.collectors.test_multi_process import running
from tests.collectors.test_weights import constant_policy

pytestmark = [pytest.mark.usefixtures("forked"), pytest.mark.filterwarnings("ignore")]
ONE = torch.ones(1)
MISSPELT = {
    "state dict": {"module.bias": ONE, "module.wieght": torch.ones(1, 2)},
    "nested": TensorDict(module={"bias": ONE, "wieght": torch.ones(1, 2)}),
    "deeper": TensorDict(module={"bias": ONE, "wieght": {"of": ONE}}),
    "array": {"module.bias": ONE, "wieght": ONE.numpy()},
}
SCHEMES = {
    "shared": lambda: SharedMemWeightSyncScheme(atomic=False),
    "shared, per worker": lambda: SharedMemWeightSyncScheme(atomic=False, per_worker_weights=True),
    "atomic": lambda: SharedMemWeightSyncScheme(atomic=True),
    "atomic, per worker": lambda: SharedMemWeightSyncScheme(atomic=True, per_worker_weights=True),
    "queues": MultiProcessWeightSyncScheme,
}


def weights(value):
    return TensorDict.from_module(constant_policy(value)).data


def actions(collector):
    return collector.next()["action"][:, -1, 0].tolist()


def two_workers(scheme, policy, **options):
    schemes = {"policy": SCHEMES[scheme]()}
    return running(MultiSyncCollector, counted, policy, weight_sync_schemes=schemes, cat_results="stack", **options)


@pytest.mark.fixes("collectors.weight_targets", raises=pytest.fail.Exception, match="DID NOT RAISE")
def test_a_key_that_the_policy_lacks_is_named():
    with pytest.raises(KeyError, match=r"module\.wieght"):
        collector_of(counted(), constant_policy(0.0)).update_policy_weights_(MISSPELT["nested"])


@pytest.mark.parametrize("form", MISSPELT)
@pytest.mark.parametrize("deprecated", [False, True])
def test_a_refused_update_changes_nothing(form, deprecated):
    policy = constant_policy(0.0)
    updater = VanillaWeightUpdater(policy_weights=TensorDict.from_module(policy).data) if deprecated else None
    collector = collector_of(counted(), policy, weight_updater=updater)
    with pytest.raises(KeyError, match="wieght"):
        collector.update_policy_weights_(MISSPELT[form])
    with pytest.raises(ValueError, match="no worker 1"):
        collector.update_policy_weights_(weights(1.0), worker_ids=[1])
    assert policy.module.bias == 0


@pytest.mark.parametrize("some", [{"module.bias": ONE}, TensorDict({"module.bias": ONE}), {"module.bias": ONE.numpy()}])
def test_some_of_the_weights_are_enough(some):
    collector_of(counted(), policy := constant_policy(0.0)).update_policy_weights_(some, worker_ids=0)
    assert policy.module.bias == 1


@pytest.mark.fixes("collectors.weight_targets", raises=pytest.fail.Exception, match="DID NOT RAISE")
@pytest.mark.parametrize("scheme", ["shared", "shared, per worker"])
def test_workers_that_share_memory_are_not_updated_apart(scheme):
    with two_workers(scheme, constant_policy(0.0)) as collector:
        with pytest.raises(ValueError, match=r"\[1\] read the same shared memory"):
            collector.update_policy_weights_(weights(0.5), worker_ids=[0])
        with pytest.raises(ValueError, match="same shared memory"):
            collector.update_policy_weights_({0: weights(0.5), 1: weights(0.25)})
        assert actions(collector) == [0, 0]
        collector.update_policy_weights_(weights(0.5), worker_ids=[1, 0])
        assert actions(collector) == [0.5, 0.5]


@pytest.mark.parametrize("scheme", ["atomic", "atomic, per worker", "queues"])
def test_only_the_named_workers_and_only_known_keys(scheme):
    with two_workers(scheme, policy := constant_policy(0.0)) as collector:
        collector.update_policy_weights_(weights(0.5), worker_ids=1)
        assert actions(collector) == [0, 0.5]
        torch.nn.init.constant_(policy.module.bias, 0.25)
        collector.update_policy_weights_(worker_ids=[0])
        with pytest.raises(KeyError, match="wieght"):
            collector.update_policy_weights_(MISSPELT["nested"])
        with pytest.raises(ValueError, match="no worker 2"):
            collector.update_policy_weights_(weights(1.0), worker_ids=[0, 2])
        assert actions(collector) == [0.25, 0.5]


def test_workers_with_policies_of_their_own():
    factories = [lambda: constant_policy(0.0), lambda: constant_policy(0.5)]
    with two_workers("shared", None, policy_factory=factories) as collector:
        collector.update_policy_weights_({0: weights(0.25), 1: weights(1.0)}, worker_ids=[0])
        assert actions(collector) == [0.25, 0.5]
    with two_workers("queues", None, policy_factory=factories) as collector:
        with pytest.raises(RuntimeError, match="wieght"):
            collector.update_policy_weights_(MISSPELT["nested"])
        assert actions(collector) == [0, 0.5]

import gc
import pickle
import sys
import warnings
import weakref

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import data, modules, objectives
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

import torchrl_devicefix
from tests.objectives import zoo
from tests.replaying.runs import (
    ACT,
    ALGORITHMS,
    OBS,
    Run,
    batch_of,
    bits,
    is_fused,
    mlp,
    replays,
    tanh_actor,
    without_replaying,
)
from tests.stock import stock_torchrl
from torchrl_devicefix.replaying import calls
from torchrl_devicefix.replaying.steps import Step, Value, layout_of
from torchrl_devicefix.replaying.writing import Writer

pytestmark = pytest.mark.filterwarnings("ignore")
UNCOMPILED_INIT = nn.Module.__init__  # torch.compile in an earlier test patches it for good
# They warn at each call, time themselves, differentiate, or assign to `.data`.
NOT_REPLAYED = {"DistillationLoss", "SFTLoss", "DreamerV3Loss", "DreamerActorLoss", "GAILLoss", "KLPENPPOLoss"}


def modules_run_by(work):
    seen = []
    sys.setprofile(lambda frame, event, _: frame.f_code is nn.Linear.forward.__code__ and seen.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(seen)


@pytest.mark.fixes("replaying.losses")
def test_a_loss_leaves_its_modules_out():
    run = Run("DQN")
    run.update(5)
    assert modules_run_by(run.update) == 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_is_stocks_with_default_settings(algorithm):
    ours = Run(algorithm)
    ours.update(35)
    assert replays(ours.loss) == 30 and is_fused(ours.loss)
    with stock_torchrl():
        expected = Run(algorithm)
        expected.update(35)
    assert ours.log == expected.log


@pytest.fixture
def every_warning():
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(4),
    "BatchNorm1d": lambda: nn.BatchNorm1d(4),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "RMSNorm": lambda: nn.RMSNorm(4),
}


@pytest.mark.parametrize("kind", NORMS)
def test_normalising_layers_are_replayed_until_their_backend_changes(kind, eager, every_warning, monkeypatch):
    def log():
        run = Run("DQN", net=lambda: nn.Sequential(nn.Linear(OBS, 4), NORMS[kind](), nn.Linear(4, ACT)))
        run.do(lambda run: run.update(7))
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.cudnn, "enabled", False)
            run.update()
        return run.log, replays(run.loss)

    ours, count = log()
    with stock_torchrl():
        assert ours == log()[0] and count == 4


@pytest.mark.parametrize("name", ["add", "add_", "sub", "mul", "div"])
def test_an_operator_on_a_number_keeps_its_meaning(name, every_warning):
    operator, tensor, writer = getattr(torch.ops.aten, name).Scalar, torch.linspace(-1, 1, 999), Writer()
    numbers = (0.1, 0.7)[: len(operator._schema.arguments) - 1]
    given, result = (Value(object(), layout_of(tensor)) for _ in range(2))
    writer.names[given] = "x"
    lines = writer.body([Step(operator, (given, *numbers), {}, result)], {result}, True)
    replay = writer.function("x", [*lines, f"return {writer.text(result)}"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert bits(replay(tensor.clone())) == bits(operator(tensor.clone(), *numbers))


def test_terms_that_a_script_calls_are_replayed(eager):
    def log():
        run = Run("TD3")
        for _ in range(7):
            for method in (run.loss.value_loss, run.loss.actor_loss):
                term, logged = method(run.batch())
                term.backward()
                run.note(term, *logged.values())
                run.descend()
        return run.log, replays(run.loss)

    ours = log()
    with stock_torchrl():
        assert ours == (log()[0], 8)


def trained(name):
    torch.manual_seed(0)
    loss, log = zoo.factory(name)(), []
    targets = (
        objectives.SoftUpdate(loss, tau=0.1)
        if any(key.startswith("target_") and key.endswith("_params") for key in loss._modules)
        else None
    )
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    for step in range(7):
        batch = zoo.batch_for(name).apply(
            lambda leaf, step=step: leaf * 0.9**step if leaf.is_floating_point() else leaf
        )
        results = loss(batch)
        results = results[0] if isinstance(results, tuple) else results
        if weights:
            sum(term.mean() for key, term in results.items() if key.startswith("loss") and term is not None).backward()
            torch.optim.SGD(weights, 0.01).step()
            loss.zero_grad()
        if targets:
            targets.step()
        entries = [*results.items(True, True), *batch.items(True, True), *loss.state_dict().items()]
        log += [(key, bits(value)) for key, value in entries if isinstance(value, torch.Tensor)]
    return [*log, bits(torch.rand(1))], loss


@pytest.mark.parametrize("name", sorted(zoo.BUILDERS.keys() - NOT_REPLAYED))
def test_the_zoo(name, eager, monkeypatch):
    monkeypatch.setattr(nn.Module, "__init__", UNCOMPILED_INIT)
    for kind in (zoo.Net, zoo.Centred, zoo.LocAndScale, zoo.LanguageModel):
        torchrl_devicefix.declare_pure(kind)
    ours, loss = trained(name)
    is_compiled = name == "FQLLoss" and torch.__version__ >= "2.14"  # there its flow runs in torch's scan
    assert replays(loss) == 0 if is_compiled else replays(loss) >= 3
    with without_replaying():  # other fixes change what several of these losses learn
        assert ours == trained(name)[0]


ESTIMATORS = {GAE: {"lmbda": 0.9}, TD0Estimator: {}, TD1Estimator: {}, TDLambdaEstimator: {"lmbda": 0.9}}


def estimates(kind, **options):
    torch.manual_seed(0)
    value = modules.ValueOperator(mlp(OBS, 1))
    estimator, log = kind(gamma=0.9, value_network=value, **ESTIMATORS[kind], **options), []
    for step in range(12):
        batch = batch_of(value).exclude("advantage", "value_target").expand(2, 4).clone()
        if step < 9:  # and then episodes of other lengths
            batch["next", "done"] = batch["next", "terminated"] = torch.arange(4).expand(2, 4).unsqueeze(-1) == 1
        with torch.no_grad():
            log += [(key, bits(leaf)) for key, leaf in estimator(batch).items(True, True)]
    return log, replays(estimator)


@pytest.mark.fixes("replaying.estimators")
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators(kind):
    ours, count = estimates(kind)
    with stock_torchrl():
        assert ours == estimates(kind)[0]
    assert count >= 4


def test_a_loop_over_a_long_trajectory_is_given_up_early(eager):
    def advantages():
        torch.manual_seed(0)
        estimator = GAE(gamma=0.9, lmbda=0.9, value_network=(value := modules.ValueOperator(mlp(OBS, 1))))
        batch = batch_of(value, 600).exclude("advantage", "value_target")
        with torch.no_grad():
            return [bits(estimator(batch.clone())["advantage"]) for _ in range(4)], estimator

    ours, estimator = advantages()
    assert not calls.history_of(estimator, "__call__").recordings
    assert "long loop" in next(row.detail for row in torchrl_devicefix.status() if row.name == "replaying.estimators")
    with stock_torchrl():
        assert ours == advantages()[0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_recordings_go_with_their_loss(algorithm, eager):
    run = Run(algorithm)
    run.update(6)
    loss, weight, key = weakref.ref(run.loss), weakref.ref(run.weights[0]), id(run.loss)
    del run
    gc.collect()
    assert loss() is None and key not in calls._histories
    gc.collect()
    assert weight() is None


def test_recordings_go_with_a_module_that_its_parts_refer_to(eager):
    run = Run("DQN")
    vars(run.layer)["parents"] = [run.loss]
    run.update(6)
    assert replays(run.loss)
    loss = weakref.ref(run.loss)
    del run
    gc.collect()
    assert loss() is None


def test_a_pickle_holds_no_recording(eager):
    run = Run("DQN")
    run.update(6)
    assert replays(run.loss) and b"replaying" not in pickle.dumps(run.loss)


def test_a_backward_pass_frees_the_batch(eager):
    run = Run("PPO")
    run.update(6)
    batch = run.batch()
    observation, terms = weakref.ref(batch["observation"]), run.forward(batch)
    sum(terms).backward()
    del batch
    assert "NodeBackward" in terms[0].grad_fn.name() and observation() is None


@pytest.mark.parametrize("goes_backward", [True, False])
def test_a_kept_term_does_not_keep_what_the_others_have_saved(goes_backward, eager):
    def log():
        run, kept, advantages = Run("PPO"), [], []
        run.loss.normalize_advantage = False
        run.update(6)
        for _ in range(20):
            batch = run.batch()
            advantages.append(weakref.ref(batch["advantage"]))
            kept.append(run.loss(batch)["loss_critic"])
            if goes_backward:
                kept[-1].backward()
                run.descend()
        del batch
        held = sum(own() is not None for own in advantages)
        kept.clear()
        return run, held

    with stock_torchrl():
        expected, _ = log()
    ours, held = log()
    assert held <= 4 and ours.log == expected.log and is_fused(ours.loss)


def test_a_second_derivative_passes_by_a_later_change_of_an_entry(eager):
    def log():
        run = Run("SAC")
        actor = tanh_actor(nn.Sequential(nn.Tanh(), nn.Linear(OBS, 2 * ACT)))
        actor.module[0].in_keys = ["hidden"]
        trunk = TensorDictModule(nn.Linear(OBS, OBS), ["observation"], ["hidden"])
        actor = modules.SafeProbabilisticTensorDictSequential(trunk, *actor.module)
        critic = modules.ValueOperator(mlp(OBS + ACT, 1), ["observation", "action"])
        run.loss = objectives.SACLoss(actor, critic, target_entropy=-2.0)
        run.targets = objectives.SoftUpdate(run.loss, tau=0.1)
        run.update(6)
        term = run.forward(batch := run.batch())[0]
        batch["hidden"].mul_(2)
        grads = torch.autograd.grad(term, run.weights, create_graph=True, allow_unused=True)
        sum(grad.square().sum() for grad in grads if grad is not None).backward()
        run.descend()
        return run.log, term.grad_fn.name()

    ours, name = log()
    with stock_torchrl():
        assert ours == log()[0] and "NodeBackward" in name


def test_a_move_lets_go_of_the_old_tensors(eager):
    run = Run("DQN")
    run.update(6)
    run.loss.double()
    assert not calls.history_of(run.loss, "__call__").recordings
    run.update(5)
    assert is_fused(run.loss)


def test_a_call_that_keeps_changing_stops_being_recorded():
    run = Run("DQN")
    with torch.no_grad():
        for step in range(300):
            run.layer.steps = step
            run.loss(run.batch())
    history = calls.history_of(run.loss, "__call__")
    assert history.attempts == 4 and history.patience > 700
    assert "keeps changing, in steps" in history.reason


def test_a_call_whose_recordings_disagree_is_soon_left_alone():
    def train():
        torch.manual_seed(0)
        net = modules.MLP(OBS, (5, ACT), num_cells=[5])
        actor = modules.DistributionalQValueActor(net, torch.linspace(-1, 1, 5), spec=data.OneHot(ACT))
        loss, source, log = objectives.DistributionalDQNLoss(actor, gamma=0.9), Run("DQN"), []
        objectives.SoftUpdate(loss, tau=0.1)
        with torch.no_grad():
            log += [bits(loss(batch_of(source.loss, 64))["loss"]) for _ in range(300)]
        return log, calls.history_of(loss, "__call__").attempts

    ours, attempts = train()
    with stock_torchrl():
        assert ours == train()[0] and attempts == 4


def test_recordings_are_bounded(eager):
    value = TensorDictModule(nn.Linear(OBS, 1), ["observation"], ["state_value"])
    estimator = TD0Estimator(gamma=0.9, value_network=value)
    for rows in range(1, calls.MOST_RECORDINGS + 3):
        for _ in range(4):
            estimator(batch_of(value, rows))
    assert len(calls.history_of(estimator, "__call__").recordings) == calls.MOST_RECORDINGS


def test_a_compiled_loss_is_left_to_the_compiler(eager):
    run = Run("DQN")
    run.update(6)
    graphs, before, batch = [], replays(run.loss), run.batch()
    compiled = torch.compile(run.loss, backend=lambda graph, _: graphs.append(graph) or graph)
    term = compiled(batch.clone())["loss"]
    assert graphs and replays(run.loss) == before
    assert all(torch.equal(term, run.loss(batch.clone())["loss"]) for _ in range(4)) and replays(run.loss) > before


def test_under_ddp_a_replay_keeps_its_graph(eager, tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)

    def log():
        run = Run("SAC")
        wrapped = nn.parallel.DistributedDataParallel(run.loss, find_unused_parameters=True)
        for step in range(8):
            wrapped(run.batch())["loss_actor" if step % 2 else "loss_qvalue"].backward()
            run.descend()
        return run.log, replays(run.loss)

    try:
        ours = log()
        with without_replaying():
            assert ours == (log()[0], 5)
    finally:
        torch.distributed.destroy_process_group()

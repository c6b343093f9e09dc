"""Small training runs on the libraries' own modules, and what a script may do in the middle of one."""

import contextlib
import copy
import pickle
import threading
import warnings
from unittest import mock

import torch
import torch.nn.functional as functional
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode
from torchrl import data, modules, objectives
from torchrl.envs import ExplorationType, set_exploration_type

import torchrl_devicefix
from tests.stock import stock_torchrl
from torchrl_devicefix.replaying import calls, program

OBS, ACT, ROWS = 3, 2, 4
ALGORITHMS = ("SAC", "TD3", "PPO", "DQN")


@contextlib.contextmanager
def eagerly():
    """A call is replayed from the fourth on, and its backward pass from the fifth."""
    patience = mock.patch.multiple(calls, LEAST_PATIENCE=1, MOST_PATIENCE=1)
    with patience, mock.patch.object(program, "PASSES_BEFORE_FUSING", 1):
        yield


def replays(owner):
    return sum(history.replays for history in calls._histories.get(id(owner), {}).values())


def is_fused(loss):
    return "NodeBackward" in next(iter(terms_of(loss, batch_of(loss)).values())).grad_fn.name()


def mlp(inputs, outputs, **options):
    return modules.MLP(inputs, outputs, num_cells=[5], activation_class=nn.ReLU, **options)


def tanh_actor(net=None):
    net = nn.Sequential(net or mlp(OBS, 2 * ACT), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=data.Bounded(-2, 2, (ACT,)),
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": torch.full((ACT,), -2.0), "high": torch.full((ACT,), 2.0)},
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )


def loss_of(algorithm, net=None):
    critic = modules.ValueOperator(mlp(OBS + ACT, 1), ["observation", "action"])
    if algorithm == "SAC":
        return objectives.SACLoss(tanh_actor(net), critic)
    if algorithm == "PPO":
        return objectives.ClipPPOLoss(tanh_actor(net), modules.ValueOperator(mlp(OBS, 1)), normalize_advantage=True)
    if algorithm == "TD3":
        actor = TensorDictSequential(
            TensorDictModule(net or mlp(OBS, ACT), ["observation"], ["action"]), modules.TanhModule(["action"])
        )
        return objectives.TD3Loss(actor, critic, bounds=(-1.0, 1.0))
    return objectives.DQNLoss(modules.QValueActor(net or mlp(OBS, ACT), spec=data.OneHot(ACT)), action_space="one-hot")


def batch_of(loss, rows=ROWS):
    done = torch.rand(rows, 1) < 0.3
    after = {"observation": torch.randn(rows, OBS), "reward": torch.randn(rows, 1), "done": done}
    batch = TensorDict(observation=torch.randn(rows, OBS), next={**after, "terminated": done.clone()}, batch_size=rows)
    is_discrete = isinstance(loss, objectives.DQNLoss)
    batch["action"] = functional.one_hot(torch.randint(ACT, (rows,)), ACT) if is_discrete else torch.rand(rows, ACT)
    batch.update({"action_log_prob": -torch.rand(rows), "advantage": torch.randn(rows, 1)})
    batch["value_target"] = torch.randn(rows, 1)
    weight = next(loss.parameters())
    return batch.to(weight.device).apply(lambda leaf: leaf.to(weight.dtype) if leaf.is_floating_point() else leaf)


def terms_of(loss, batch):
    return {key: term for key, term in loss(batch).items() if key.startswith("loss")}


def bits(tensor):
    return None if tensor is None else (tensor.dtype, tensor.shape, tensor.requires_grad, repr(tensor.tolist()))


class Run:
    """Notes in ``log`` all that a script could see."""

    def __init__(self, algorithm, device="cpu", net=None):
        torch.manual_seed(0)
        loss = loss_of(algorithm, net and net())
        self.device, self.log, self.rows = torch.device(device), [], ROWS
        self.loss = loss.to(device)
        self.loss.make_value_estimator(gamma=0.9, device=self.device)
        self.targets = None if algorithm == "PPO" else objectives.SoftUpdate(self.loss, tau=0.1)

    @property
    def weights(self):
        return [weight for weight in self.loss.parameters() if weight.requires_grad]

    @property
    def network(self):
        return getattr(self.loss, "actor_network", None) or self.loss.value_network

    @property
    def layer(self):
        return next(module for module in self.network.modules() if isinstance(module, nn.Linear))

    def batch(self):
        return batch_of(self.loss, self.rows)

    def note(self, *tensors):
        self.log += map(bits, tensors)

    def forward(self, batch=None):
        batch = self.batch() if batch is None else batch
        results = self.loss(batch)
        for part in (results, batch):
            self.log.append((part.batch_size, part.device, part.names, list(part.keys(True))))
            self.note(*part.values(True, True))
        return [term for key, term in results.items() if key.startswith("loss")]

    def total(self):
        return sum(term.sum() for term in self.forward())

    def descend(self):
        with torch.no_grad():
            for weight in self.weights:
                self.note(weight.grad)
                if weight.grad is not None:
                    weight -= 0.05 * weight.grad
                    weight.grad = None
        if self.targets:
            self.targets.step()

    def update(self, times=1):
        for _ in range(times):
            self.total().backward()
            self.descend()

    def do(self, move):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                move(self)
            except (RuntimeError, AttributeError, KeyError, ValueError, TypeError) as error:
                self.log.append((type(error), str(error)[:40]))
                self.loss.zero_grad()  # how far a failed backward pass gets is left open
        self.log += [str(warning.message) for warning in caught]
        self.note(torch.rand(1), torch.rand(1, device=self.device))


MOVES = {}


def move(function):
    MOVES[function.__name__] = function
    return function


def once_under(name, context):
    def update(run):
        with context(run):
            run.forward() if not torch.is_grad_enabled() else run.update()

    MOVES[name] = update


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


once_under("no_grad", lambda run: torch.no_grad())
once_under("inference_mode", lambda run: torch.inference_mode())
once_under("autocast", lambda run: torch.autocast("cpu", torch.bfloat16))
once_under("anomaly_mode", lambda run: torch.autograd.detect_anomaly())
once_under("saved_on_cpu", lambda run: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float))
once_under("exploration", lambda run: set_exploration_type(ExplorationType.RANDOM))
once_under("patched_class", lambda run: mock.patch.object(nn.ReLU, "forward", lambda _, x: x.abs()))
once_under("patched_function", lambda run: mock.patch.object(functional, "linear", _doubled(functional.linear)))
once_under("patched_instance", lambda run: mock.patch.object(run.layer, "forward", _doubled(run.layer.forward)))
once_under("class_attribute", lambda run: mock.patch.object(objectives.LossModule, "_loss_mask_key", ("next", "done")))
once_under("hook", lambda run: run.layer.register_forward_hook(lambda _, __, result: result + 1))
once_under("backward_hook", lambda run: run.layer.register_full_backward_pre_hook(lambda _, grad: (2 * grad[0],)))
once_under("global_hook", lambda run: nn.modules.module.register_module_forward_pre_hook(lambda *_: run.log.append(1)))
once_under("weight_hook", lambda run: run.weights[-1].register_hook(lambda grad: grad.clamp(-0.01, 0.01)))


@move
def attribute(run):
    run.loss.reduction = "sum" if run.loss.reduction == "mean" else "mean"


@move
def other_key(run):
    run.loss.set_keys(reward="observation")


@move
def other_estimator(run):
    run.loss.make_value_estimator(gamma=0.5, device=run.device)


@move
def annealed_buffers(run):
    for buffer in (*run.loss._buffers.values(), run.loss.value_estimator.gamma):
        if buffer is not None and buffer.is_floating_point():
            buffer.data.mul_(0.5)


@move
def other_bounds(run):
    for module in run.network.modules():
        for bound in getattr(module, "distribution_kwargs", {}).values():
            bound.copy_(bound.sign())


@move
def other_layer(run):
    next(module for module in run.network.modules() if isinstance(module, modules.MLP))[1] = nn.Dropout(0.5)


@move
def other_mode(run):
    run.network.train(not run.network.training)


@move
def other_shape(run):
    run.rows = 9 - run.rows


@move
def frozen_weight(run):
    run.weights[0].requires_grad_(False)


@move
def other_memory(run):
    for weight in run.weights:
        weight.data = weight.data * 0.5


@move
def load(run):
    run.loss.load_state_dict(
        {key: 0.9 * value if torch.is_tensor(value) else value for key, value in run.loss.state_dict().items()}
    )


@move
def pickled(run):
    run.network.load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(run.network))).state_dict())


@move
def missing_key(run):
    run.forward(run.batch().exclude("action"))


@move
def masked_batch(run):
    run.forward(run.batch().set(("collector", "mask"), torch.arange(run.rows, device=run.device) > 0))


@move
def named_batch(run):
    run.forward(run.batch().refine_names("time"))


@move
def locked_batch(run):
    run.forward(run.batch().lock_())


@move
def aliased_entries(run):
    batch = run.batch()
    run.forward(batch.set(("next", "observation"), batch["observation"]))


@move
def encoded_input(run):
    for _ in range(6):
        batch, scale = run.batch(), torch.ones((), device=run.device, requires_grad=True)
        sum(term.sum() for term in run.forward(batch.set("observation", batch["observation"] * scale))).backward()
        run.note(scale.grad)


@move
def not_a_number(run):
    batch = run.batch()
    batch["observation"][0] = torch.nan
    run.forward(batch)


@move
def term_by_term(run):
    for term in run.forward():
        term.sum().backward()
        run.note(*(weight.grad for weight in run.weights))


@move
def step_between_terms(run):
    for term in run.forward():
        term.sum().backward(retain_graph=True)
        run.descend()


@move
def retained(run):
    total = run.total()
    total.backward(retain_graph=True)
    total.backward()


@move
def twice(run):
    total = run.total()
    total.backward()
    total.backward()


@move
def step_before_backward(run):
    total = run.total()
    with torch.no_grad():
        torch._foreach_mul_(run.weights, 0.9)
    total.backward()


@move
def input_changed_before_backward(run):
    batch = run.batch()
    total = sum(term.sum() for term in run.forward(batch))
    batch["observation"].mul_(2)
    total.backward()


@move
def some_weights_first(run):
    total = run.total()
    run.note(*torch.autograd.grad(total, run.weights[-2:], retain_graph=True, allow_unused=True))
    total.backward(inputs=run.weights[:3])


@move
def two_calls_and_a_penalty(run):
    (run.total() + sum(weight.square().sum() for weight in run.weights) + 0.3 * run.total()).backward()


@move
def gradient_of_an_entry(run):
    batch = run.batch()
    total = sum(term.sum() for term in run.forward(batch))
    for entry in (own for own in batch.values() if isinstance(own, torch.Tensor) and own.requires_grad):
        entry.register_hook(lambda grad: 3 * grad)
        run.note(*torch.autograd.grad(total, entry, retain_graph=True, allow_unused=True))
    total.backward()


@move
def second_derivative(run):
    grads = torch.autograd.grad(run.total(), run.weights, create_graph=True, allow_unused=True)
    sum(grad.square().sum() for grad in grads if grad is not None).backward()


@move
def gradient_penalty(run):
    total = run.total()
    grads = torch.autograd.grad(total, run.weights, create_graph=True, allow_unused=True)
    (total + sum(grad.square().sum() for grad in grads if grad is not None)).backward()


@move
def batched_gradients(run):
    scales = torch.tensor([1.0, 2.0], device=run.device)
    run.note(*torch.autograd.grad(run.total(), run.weights[-1], scales, is_grads_batched=True, allow_unused=True))


class _Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.zeros else result


@contextlib.contextmanager
def _counted(run):
    with FlopCounterMode(display=False) as counter:
        yield
    run.log.append(counter.get_total_flops())


@contextlib.contextmanager
def _frozen(run):
    weights = run.weights[1::2]
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def backward_under(name, context):
    def once(run, create_graph):
        total = run.total()
        with context(run):
            total.backward(create_graph=create_graph)
        run.descend()

    MOVES[f"backward_{name}"] = lambda run: once(run, False)
    MOVES[f"graph_of_backward_{name}"] = lambda run: _quietly(once, run, True)


def _quietly(function, *args):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward")  # torch gives it once in a process
        function(*args)


backward_under("in_inference_mode", lambda run: torch.inference_mode())
backward_under("under_autocast", lambda run: torch.autocast("cpu", torch.bfloat16))
backward_under("in_anomaly_mode", lambda run: torch.autograd.detect_anomaly())
backward_under("under_a_function_mode", lambda run: _Doubling())
backward_under("counted", _counted)
backward_under("frozen", _frozen)
backward_under("with_hooks", lambda run: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone))
backward_under("without_hooks", lambda run: torch.autograd.graph.disable_saved_tensors_hooks("no hooks"))


def transformed(name, transform):
    def once(run, create_graph):
        total = run.total()

        def gradient(scale):
            grads = torch.autograd.grad(total, run.weights, scale, True, create_graph, allow_unused=True)
            return torch.cat([grad.flatten() for grad in grads if grad is not None])

        run.note(result := transform(gradient, torch.tensor([1.0, 3.0], device=run.device)))
        (total + result.square().sum()).backward()

    MOVES[f"{name}_gradient"] = lambda run: once(run, False)
    MOVES[f"{name}_penalty"] = lambda run: once(run, True)


def _tangent(function, scales):
    with forward_ad.dual_level(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first dual tensor of a process loads scripted code
        return forward_ad.unpack_dual(function(forward_ad.make_dual(*map(torch.clone, scales)))).tangent.detach()


transformed("mapped", lambda function, scales: torch.vmap(function)(scales))
transformed("dual", _tangent)


@move
def many_calls(run):
    sum(run.total() for _ in range(7)).backward()


@move
def backward_on_another_thread(run):
    total = run.total()
    thread = threading.Thread(target=run.do, args=(lambda _: total.backward(),))
    thread.start()
    thread.join()


@move
def on_another_thread(run):
    thread = threading.Thread(target=run.do, args=(Run.update,))
    thread.start()
    thread.join()


def log_of(algorithm, names, device="cpu"):
    run = Run(algorithm, device)
    run.update(6)
    for name in names:
        run.do(MOVES[name])
        run.do(lambda run: run.update(5))
    return run.log, replays(run.loss)


def assert_as_without_replaying(algorithm, names, device="cpu", without=stock_torchrl):
    with eagerly():
        ours, count = log_of(algorithm, names, device)
    with without():
        expected, none = log_of(algorithm, names, device)
    assert count >= 3 and none == 0
    for place, (own, other) in enumerate(zip(ours, expected, strict=False)):
        assert own == other, (place, own, other)
    assert len(ours) == len(expected)


@contextlib.contextmanager
def without_replaying():
    torchrl_devicefix.patch(skip="replaying")
    try:
        yield
    finally:
        torchrl_devicefix.patch()


scripts = st.tuples(st.sampled_from(ALGORITHMS), st.lists(st.sampled_from(sorted(MOVES)), min_size=2, max_size=3))

"""CatFrames against stock, and against a plain deque."""

import copy
import io
import pickle
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.envs import (
    CatFrames,
    Compose,
    FrameSkipTransform,
    NoopResetEnv,
    ObservationNorm,
    TimeMaxPool,
    TransformedEnv,
)

from tests.envs.transforms.envs import Ticker, assert_same, snapshot, ticker, used
from tests.stock import stock_torchrl
from torchrl_devicefix.envs.transforms import cat_frames

OBS = ["observation"]
BUFFER = "_cat_buffers_observation"


def frames(n=3, dim=-1, **kwargs):
    return CatFrames(n, dim, OBS, ["stack"], **kwargs)


class Deques:
    """One deque of frames for each env."""

    def __init__(self, n, dim, batch, padding):
        self.n, self.dim, self.batch, self.padding = n, dim, batch, padding
        self.rows = {}

    def reset(self, data, mask):
        for index in np.ndindex(self.batch):
            if mask[index]:
                pad = data[index] if self.padding == "same" else torch.full_like(data[index], 9)
                self.rows[index] = deque([pad] * (self.n - 1) + [data[index]], self.n)

    def step(self, data):
        for index in np.ndindex(self.batch):
            self.rows[index].append(data[index])

    def stacks(self):
        rows = torch.stack([torch.cat(list(row), self.dim) for row in self.rows.values()])
        return rows.view(*self.batch, *rows.shape[1:])


OPERATIONS = ["step"] * 6 + ["reset", "partial", "partial", "save", "load", "load fresh", "clone", "deepcopy", "pickle"]


@settings(max_examples=120)
@given(
    n=st.integers(1, 4),
    dim=st.sampled_from([-1, -2]),
    batch=st.sampled_from([(), (3,), (2, 2), (2, 1, 2)]),
    dtype=st.sampled_from([torch.float32, torch.uint8]),
    padding=st.sampled_from(["same", "constant"]),
    operations=st.lists(st.sampled_from([*OPERATIONS, "move", "move"]), min_size=8, max_size=30),
    seed=st.integers(0, 1000),
)
def test_any_sequence_equals_a_deque(n, dim, batch, dtype, padding, operations, seed, accelerator):
    torch.manual_seed(seed)
    device = torch.device("cpu")

    def new():
        return frames(n, dim, padding=padding, padding_value=9, reset_key="_reset").to(device)

    transform, model, saved, left_behind = new(), Deques(n, dim, batch, padding), None, []
    for operation in operations:
        data = torch.randint(200, (*batch, 2, 3)).to(dtype)
        given_data = TensorDict(observation=data.to(device, copy=True), batch_size=batch)
        if operation in ("step", "reset", "partial"):
            if operation == "step" and model.rows:
                model.step(data)
                result = transform._step(given_data, given_data)
            else:
                mask = torch.rand(batch) < (0.5 if operation == "partial" and model.rows else 1)
                if not mask.any():
                    continue
                model.reset(data, mask)
                result = transform._reset(TensorDict(_reset=mask[..., None].to(device), batch_size=batch), given_data)
            assert result["stack"].device == device
            assert_same(result["stack"], model.stacks())
            result.zero_()  # neither the input nor the output is the stack's memory
        elif operation == "save":
            saved = (transform.state_dict(), copy.deepcopy(model))
        elif operation.startswith("load") and saved:
            transform = new() if operation == "load fresh" else transform
            transform.load_state_dict(saved[0])
            model = copy.deepcopy(saved[1])
        elif operation in ("clone", "deepcopy", "pickle"):
            left_behind.append((transform, copy.deepcopy(model)))
            copiers = {"clone": CatFrames.clone, "deepcopy": copy.deepcopy}
            transform = copiers.get(operation, lambda t: pickle.loads(pickle.dumps(t)))(transform)
        elif operation == "move":
            device = accelerator if device.type == "cpu" else torch.device("cpu")
            transform.to(device)
        assert getattr(transform, BUFFER).device == device
    for transform, model in left_behind:
        held = transform.state_dict()[BUFFER]
        assert_same(held, model.stacks() if model.rows else torch.empty(0, dtype=held.dtype))


CHAINS = {
    "alone": lambda: [frames()],
    "in place, padded": lambda: [CatFrames(4, -2, OBS, padding="constant", padding_value=2)],
    "chained keys": lambda: [frames(), CatFrames(2, -1, ["stack"], ["twice"])],
    "before a frame skip": lambda: [frames(), FrameSkipTransform(3)],
    "before no-ops": lambda: [frames(), TimeMaxPool(OBS, T=2), NoopResetEnv(4)],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_outputs_and_state_equal_stock(chain):
    def run():
        torch.manual_seed(0)
        env = ticker(*CHAINS[chain](), frame=(2, 3), horizon=20)
        return env.rollout(25, break_when_any_done=False).to_dict(), snapshot(env), torch.get_rng_state()

    with stock_torchrl():
        expected = run()
    assert_same(run(), expected)


def test_the_drop_in_shares_frames_with_a_frame_skip_when_the_swap_is_off():
    with stock_torchrl():
        stacks = [
            ticker(cls(3, -1, OBS), FrameSkipTransform(2)).rollout(4)["observation"]
            for cls in (CatFrames, cat_frames.CatFrames)
        ]
    assert_same(*stacks)


def test_the_swap_can_come_and_go_within_an_episode():
    def run(toggling):
        with stock_torchrl():
            env = ticker(frames(), FrameSkipTransform(2))
            data = env.reset().set("action", torch.zeros(2))
        stacks = []
        for _ in range(3):
            with stock_torchrl():
                stacks.append(env.step(data)["next", "stack"])
                if not toggling:
                    stacks.append(env.step(data)["next", "stack"])
            if toggling:
                stacks.append(env.step(data)["next", "stack"])
        return stacks

    assert_same(run(True), run(False))


@pytest.mark.parametrize("steps", [0, 5])
def test_pickles_and_state_need_no_plugin(steps):
    env = used(ticker(frames()), steps) if steps else ticker(frames())
    pickled, state = pickle.dumps(env), env.state_dict()
    assert b"devicefix" not in pickled
    with stock_torchrl():
        twin = pickle.loads(pickled)
        twin.load_state_dict(state)
        stack = twin.rollout(3)["stack"]
    assert_same(stack, env.rollout(3)["stack"])


def test_a_file_holds_one_stack_and_no_more():
    env, file = used(ticker(frames(4), frame=(1000,))), io.BytesIO()
    torch.save(env.state_dict(), file)
    assert file.tell() < 5 * 1000 * 4


@pytest.mark.fixes("catframes.fast")
def test_a_step_does_not_roll_the_stack(monkeypatch):
    rolls, roll = [], torch.roll
    monkeypatch.setattr(torch, "roll", lambda *args, **kwargs: rolls.append(1) or roll(*args, **kwargs))
    used(ticker(frames()))
    assert not rolls


def test_gradients_flow_as_on_stock():
    def gradient():
        transform, frame = frames(reset_key="_reset"), torch.ones(3, requires_grad=True)
        transform._reset(TensorDict(), TensorDict(observation=torch.zeros(3)))
        transform._call(TensorDict(observation=torch.zeros(3)))
        total = sum(transform._call(TensorDict(observation=frame * k))["stack"].sum() for k in (1, 2))
        return torch.autograd.grad(total, frame)

    with stock_torchrl():
        expected = gradient()
    assert_same(gradient(), expected)


@pytest.mark.fixes("catframes.state", raises=RuntimeError, match="[Ii]nference")
def test_an_env_first_run_in_inference_mode_runs_outside_it():
    env = ticker(frames(), dtype=torch.uint8)
    with torch.inference_mode():
        env.rollout(5)
    data = env.rollout(5)
    assert_same(data["stack"][:, -3:], data["observation"])


@pytest.mark.fixes("catframes.partial_reset", raises=(RuntimeError, IndexError, AssertionError))
def test_partial_reset_of_a_grid():
    env = ticker(frames(2), batch=(2, 2))
    data = env.rollout(2)[..., -1]["next"]
    mask = torch.tensor([[True, False], [False, True]])
    after = env.reset(data.clone().set("_reset", mask[..., None]))
    assert_same(after["stack"][~mask], data["stack"][~mask])
    assert_same(after["stack"][mask], after["observation"][mask].repeat(1, 2))


@pytest.mark.parametrize("cls", [lambda n=3: frames(n), lambda n=3: TimeMaxPool(OBS, T=n)], ids=["cat", "max"])
@pytest.mark.parametrize("target_used", [False, True])
class TestOtherShapes:
    @pytest.mark.fixes("catframes.state", "transforms.time_max_pool", raises=(RuntimeError, ValueError))
    @pytest.mark.parametrize(("saved", "own"), [((2,), ()), ((), (2,)), ((3,), (2, 2))])
    def test_frames_of_another_batch_size_are_dropped(self, cls, target_used, saved, own):
        target, twin = (ticker(cls(), batch=own) for _ in range(2))
        if target_used:
            used(target), used(twin)
        target.load_state_dict(used(ticker(cls(), batch=saved)).state_dict())
        assert_same(used(target).state_dict(), used(twin).state_dict())

    @pytest.mark.parametrize(
        ("n", "frame"), [(2, (2, 4)), (6, (2, 4)), (3, (2, 5)), (3, (5, 4)), (4, (2, 3)), (3, (7, 2, 4))]
    )
    @pytest.mark.parametrize("batch", [(), (2,)])
    def test_another_length_or_frame_shape_changes_nothing(self, cls, target_used, n, frame, batch):
        target = ticker(ObservationNorm(0.0, 1.0, OBS), cls(), frame=(2, 4))
        before = snapshot(used(target) if target_used else target)
        source = used(ticker(ObservationNorm(5.0, 1.0, OBS), cls(n), frame=frame, batch=batch))
        with pytest.raises(RuntimeError, match=r"size mismatch for transforms\.1.*frames"):
            target.load_state_dict(source.state_dict())
        assert_same(snapshot(target), before)


def test_stock_state_of_another_length_is_refused():
    with stock_torchrl():
        state = used(ticker(frames(2))).state_dict()
    with pytest.raises(RuntimeError, match=r"keeps 3 frames of shape \(3,\)"):
        ticker(frames(3)).load_state_dict(state)


def test_a_loose_transform_finds_a_misfit_at_its_first_reset():
    loose = frames()
    loose.load_state_dict(used(ticker(frames(), frame=(5,))).state_dict())
    with pytest.raises(RuntimeError, match=r"not 3 frames of shape \(3,\)"):
        TransformedEnv(Ticker(), loose).reset()


@pytest.mark.parametrize(("saved", "own"), [(torch.uint8, torch.uint8), (torch.float64, torch.float32)])
def test_loaded_frames_have_the_envs_dtype_and_device(saved, own, accelerator):
    source, target = used(ticker(frames(), dtype=saved)), ticker(frames(), dtype=own, device=accelerator)
    target.load_state_dict(source.state_dict())
    stack = target.step(TensorDict(action=torch.zeros(2), device=accelerator))["next", "stack"]
    assert (stack.dtype, stack.device) == (own, accelerator)
    assert_same(stack[:6], source.state_dict()[BUFFER][3:].to(own))


@pytest.mark.fixes("catframes.state", raises=RuntimeError, match="uninitialized")
def test_to_empty_and_share_memory_before_the_first_reset(accelerator):
    assert getattr(frames().share_memory().to_empty(device=accelerator), BUFFER).device == accelerator


@pytest.mark.parametrize("padding", ["same", "constant"])
@pytest.mark.parametrize(("batch", "frame", "dim"), [((), (3,), -1), ((2,), (4, 3), -1), ((2,), (1, 2, 2), -3)])
@pytest.mark.parametrize("out", [("agent", "stack"), "stack"])
@pytest.mark.fixes("catframes.offline")
def test_offline_stacks_of_a_nested_key_equal_online_ones(padding, batch, frame, dim, out):
    key = ("agent", "eye")
    next_out = ("next", *((out,) if isinstance(out, str) else out))
    env = ticker(CatFrames(3, dim, [key], [out], padding), key=key, batch=batch, frame=frame, horizon=4)
    online = env.rollout(10, break_when_any_done=False)
    rebuild = Compose(CatFrames(3, dim, [("next", *key), key], [next_out, out], padding))
    offline = rebuild(online.exclude(out, next_out).clone())
    assert set(offline.keys(True, True)) == set(online.keys(True, True))
    assert_same(offline[out], online[out])
    assert_same(offline[next_out], online[next_out])


def test_state_from_before_the_first_reset_has_no_empty_allocation(accelerator):
    (saved,) = CatFrames(2, -1, ["observation"]).to(accelerator).state_dict().values()
    assert saved.shape == (0,) and saved.device == accelerator and saved.untyped_storage().nbytes() >= saved.itemsize

"""One small buffer of every kind, and the ways to carry its state to another."""

import functools
import io
from collections import namedtuple

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, is_tensor_collection, lazy_stack, tensorclass
from torchrl import data
from torchrl.checkpoint import Checkpoint
from torchrl.envs.transforms import MultiStepTransform

from torchrl_devicefix.data.tables import leaves

CAPACITY, BATCH = 12, 5
Pair = namedtuple("Pair", "step half")


@tensorclass
class Transition:
    step: torch.Tensor
    label: str


def steps(start, count=BATCH):
    """Episodes of four steps."""
    step = torch.arange(start, start + count)
    done = (step % 4 == 3)[:, None]
    after = {
        "done": done,
        "terminated": done.clone(),
        "reward": step[:, None] % 7 / 3,
        "observation": step[:, None] + 1.0,
    }
    entries = {"step": step, "observation": step[:, None] + 0.0, "group": step % 2, "policy_version": -(step % 3)}
    return TensorDict({**entries, "next": after}, [count])


def with_goals(start):
    batch = steps(start)
    return batch.update({"desired_goal": batch["observation"] * 0, "achieved_goal": batch["observation"] + 0})


def transitions(start):
    return Transition(steps(start)["step"], "label", batch_size=[BATCH])


def with_text(start):
    return steps(start).set("text", NonTensorStack(*(f"step {start + i}" for i in range(BATCH))))


def ragged(start):
    agents = [
        TensorDict({name: steps(start)["observation"].repeat(1, size)}, [BATCH]) for name, size in [("a", 1), ("b", 2)]
    ]
    return steps(start).set("agents", lazy_stack(agents, 1))


def of(storage=data.LazyTensorStorage, kind=data.TensorDictReplayBuffer, batches=steps, ndim=None, **makers):
    def make(device="cpu", capacity=CAPACITY, **options):
        placed = {"device": "cpu" if storage is data.LazyMemmapStorage else device} | ({"ndim": ndim} if ndim else {})
        parts = {name: maker(capacity) if callable(maker) else maker for name, maker in makers.items()}
        return kind(storage=storage(capacity * (ndim or 1), **placed), **{"batch_size": 4, **parts, **options})

    make.batches = batches
    return make


def ensemble(device="cpu", capacity=CAPACITY):
    members = [KINDS[name](device, capacity) for name in ("multi-step", "multi-step")]
    return data.ReplayBufferEnsemble(*members, batch_size=4, sample_from_all=True)


ensemble.batches = steps
PLAIN = data.ReplayBuffer
KINDS = {
    "uniform": of(),
    "memmap": of(data.LazyMemmapStorage),
    "two dimensions": of(
        ndim=2,
        batches=lambda at: torch.stack([steps(at), steps(at + 100)]),
        sampler=lambda _: data.SliceSampler(slice_len=2),
    ),
    "tensor": of(kind=PLAIN, batches=lambda at: steps(at)["step"]),
    "memmap tensor": of(data.LazyMemmapStorage, PLAIN, lambda at: steps(at)["step"]),
    "pytree": of(
        kind=PLAIN,
        batches=lambda at: {"a": (steps(at)["step"],), 3: Pair(steps(at)["step"], steps(at)["step"].bfloat16())},
    ),
    "tensorclass": of(kind=PLAIN, batches=transitions),
    "text": of(batches=with_text),
    "ragged": of(batches=ragged),
    "list": of(data.ListStorage),
    "list of anything": of(
        data.ListStorage,
        PLAIN,
        lambda at: [(i, "x", {"a": np.arange(i)}) for i in range(at, at + BATCH)],
        collate_fn=lambda _: list,
    ),
    "lazy stack": of(data.LazyStackStorage, PLAIN, with_text),
    "compressed": of(data.CompressedListStorage, PLAIN, lambda at: steps(at).exclude("next")),
    "compressed, nested": of(data.CompressedListStorage, PLAIN),
    "prioritized": of(kind=data.TensorDictPrioritizedReplayBuffer, alpha=0.7, beta=0.5),
    "priorities beside": of(kind=data.TensorDictPrioritizedReplayBuffer, alpha=0.7, beta=0.5, sync=False),
    "greatest priority within": of(
        sampler=lambda size: data.PrioritizedSampler(size, 0.7, 0.5, max_priority_within_buffer=True)
    ),
    "prioritized slices": of(
        sampler=lambda size: data.PrioritizedSliceSampler(size, 0.7, 0.5, slice_len=2, cache_values=True)
    ),
    "prioritized n-step": of(
        kind=data.TensorDictPrioritizedReplayBuffer, alpha=0.7, beta=0.5, transform=lambda _: MultiStepTransform(2, 0.9)
    ),
    "epochs": of(sampler=lambda _: data.SamplerWithoutReplacement()),
    "slices": of(sampler=lambda _: data.SliceSampler(slice_len=2, cache_values=True)),
    "epochs of slices": of(sampler=lambda _: data.SliceSamplerWithoutReplacement(slice_len=1), batch_size=2),
    "streaming": of(sampler=lambda _: data.StreamingSliceSampler(slice_len=2), batch_size=2),
    "consuming": of(consume_after_n_samples=2),
    "stale": of(sampler=lambda _: data.StalenessAwareSampler()),
    "groups": of(sampler=lambda _: data.PromptGroupSampler(num_groups=2, group_key="group", strategy="recency")),
    "best": of(writer=lambda _: data.TensorDictMaxValueWriter(rank_key=("next", "reward"))),
    "generations": of(writer=lambda _: data.TensorDictRoundRobinWriter(track_generations=True)),
    "multi-step": of(transform=lambda _: MultiStepTransform(2, 0.9)),
    "prefetching": of(prefetch=1, sampler=lambda _: data.SamplerWithoutReplacement(shuffle=False)),
    "own generator": of(
        kind=data.TensorDictPrioritizedReplayBuffer,
        alpha=0.7,
        beta=0.5,
        generator=lambda _: torch.Generator().manual_seed(1),
    ),
    "hindsight": of(
        kind=data.HERReplayBuffer, batches=with_goals, reward_fn=lambda _: lambda td: td["desired_goal"] + 0
    ),
    "rate limited": of(kind=data.RateLimitedReplayBuffer, samples_per_insert=100),
    "remote": of(kind=data.RemoteTensorDictReplayBuffer, transform=lambda _: MultiStepTransform(2, 0.9)),
    "consolidated": of(functools.partial(data.LazyTensorStorage, consolidated=True)),
    "memmap tensorclass": of(data.LazyMemmapStorage, PLAIN, transitions),
    "ensemble": ensemble,
}


def advance(buffer, batches, start, rounds):
    """Sample, write and set priorities, from fixed global streams. Returns all that came out."""
    torch.manual_seed(start)
    np.random.seed(start)
    seen = []
    for at in range(start, start + rounds * BATCH, BATCH):
        members = vars(buffer).get("_rbs", [buffer])
        seen += [_sample(buffer)] if len(members[0]) else []
        seen += [member.extend(batches(at)) for member in members]
        seen.append(_sample(buffer))
    return flat(seen)


def _sample(buffer):
    batch, info = buffer.sample(return_info=True)
    buffer.synchronize()
    if "priority_weight" in info:
        buffer.update_priority(batch["index"].reshape(-1), batch["step"] % 5 + 0.3)
    return batch, dict(info)


def flat(value):
    def listed(leaf):
        if is_tensor_collection(leaf) and leaf.keys():
            return [flat(row) for row in leaf.unbind(0)]
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    return dict(sorted((key, listed(leaf)) for key, leaf in leaves(value)))


def by_state_dict(buffer, folder, compact=False):
    torch.save(buffer._compact_state_dict() if compact else buffer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    return lambda other: other.load_state_dict(state)


def by_held_rows(buffer, folder):
    return by_state_dict(buffer, folder, compact=True)


def by_dumps(buffer, folder):
    buffer.dumps(folder / "dump")
    return lambda other: other.loads(folder / "dump")


def by_archive(buffer, folder):
    Checkpoint(buffer=buffer, format="archive").save(folder / "archive")
    return lambda other: Checkpoint(buffer=other).load(folder / "archive")


def filled(name="uniform", rounds=3, start=0, **options):
    buffer = KINDS[name](**options)
    advance(buffer, KINDS[name].batches, start, rounds)
    return buffer

"""What the driver runs. Each function returns plain values for the tests to judge."""

import contextlib
import functools
import io
import itertools
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from torchrl.collectors import Evaluator, distributed

from tests.cluster import workload
from torchrl_devicefix.swap.switchboard import selection

PORTS = itertools.count(20000, 10)
ACTOR = {"num_cpus": 1}


def _facts(batch):
    stacks = batch["observation"].reshape(-1, batch.shape[-1], 3, 5)
    return {
        **{key: set(batch[key].flatten().tolist()) for key in ("action", "anneals", "specs_follow")},
        "workers": len(set(batch["pid"].flatten().tolist()) - {os.getpid()}),
        "frames_shift": torch.equal(stacks[0, 1, :2], stacks[0, 0, 1:]) and bool((stacks[0, 1] != stacks[0, 0]).any()),
    }


def _collect(collector, policy, update=True):
    """The facts of the first batch, and of the last, with a weight update in between."""
    try:
        batches = []
        for batch in collector:
            batches.append(_facts(batch))
            if update and len(batches) == 1:
                policy.weight.data.fill_(-0.5)
                collector.update_policy_weights_()
        return batches[0], batches[-1]
    finally:
        collector.shutdown()


@functools.cache
def _start_ray():
    """Start Ray as the example does, and return the example's names."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_collector.py"))
    example["start_local_ray"](cpus=2)
    return example


def ray_collector(paths):
    """One worker for each PYTHONPATH; ``None`` is the driver's."""
    _start_ray()
    configs = [{**ACTOR, "runtime_env": {"env_vars": {"PYTHONPATH": path}}} if path else ACTOR for path in paths]
    policy, count = workload.Witness(), len(paths)
    collector = distributed.RayCollector(
        [workload.make_env] * count,
        policy,
        frames_per_batch=4 * count,
        total_frames=12 * count,
        sync=True,
        remote_configs=configs,
    )
    return _collect(collector, policy)


def ray_evaluation():
    _start_ray()
    worker = distributed.RayEvalWorker(workload.require_annealing, workload.make_env, workload.Witness, num_gpus=0)
    try:
        worker.submit(None, max_steps=3)
        return worker.poll(timeout=120)["reward"]
    finally:
        worker.shutdown()


def ray_example():
    example = _start_ray()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example["collect"](workers=1)
    return printed.getvalue()


def torch_collector(kind, workers=1, path=None, launcher="submitit", port=None):
    """Without Slurm, submitit runs each job as a fresh local interpreter."""
    policy = workload.Witness()
    lockstep = kind == "DistributedSyncCollector"
    with mock.patch.dict(os.environ, {"PYTHONPATH": path} if path else {}):
        collector = getattr(distributed, kind)(
            [workload.make_env] * workers,
            policy,
            frames_per_batch=4 * workers,
            total_frames=12 * workers,
            launcher=launcher,
            tcp_port=port or next(PORTS),
            **({} if lockstep else {"sync": True}),
        )
    return _collect(collector, policy, update=not lockstep)


def delayed_collector(path=None):
    """The worker starts first, as under submitit_delayed_launcher, and waits for its arguments."""
    port = next(PORTS)
    start = f"from {distributed.generic.__name__} import _distributed_init_delayed as run"
    script = f"{start}; run(1, 'gloo', '127.0.0.1', {port}, 2)"
    environment = {**os.environ, "PYTHONPATH": path or os.environ["PYTHONPATH"]}
    worker = subprocess.Popen([sys.executable, "-c", script], env=environment)
    try:
        return torch_collector("DistributedCollector", launcher="submitit_delayed", port=port)
    finally:
        worker.wait(60)


def delayed_main_job():
    """Launch a main function with no workers. Slurm is absent, so its two queries are answered here."""
    with mock.patch.object(distributed.utils.subprocess, "check_output", return_value="127.0.0.1"):
        distributed.submitit_delayed_launcher(num_jobs=0)(workload.require_annealing)()
    return "finished"


def ray_load():
    """Hand one early state to two workers. Say which repeat their first batch, and how many batches differ."""
    _start_ray()
    options = {"frames_per_batch": 4, "total_frames": 400, "remote_configs": ACTOR, "sync": False}
    collector = distributed.RayCollector([workload.make_env] * 2, workload.Witness(), **options)
    try:
        state, first = collector.state_dict()[0], {}
        batches = iter(collector)
        starts = {}
        while len(starts) < 2 or min(starts.values()) < 2:
            pid = int((batch := next(batches))["pid"].flatten()[0])
            starts[pid] = starts.get(pid, 0) + 1
            first.setdefault(pid, batch["observation"].tolist())
        collector.load_state_dict(state)
        after = {}
        while len(after) < 2:
            batch = next(batches)
            after.setdefault(int(batch["pid"].flatten()[0]), batch["observation"].tolist())
        weights = _failed_load(collector) if selection() else None  # on stock it kills the worker
        return [after[pid] == first[pid] for pid in first], len(set(map(str, after.values()))), weights
    finally:
        collector.shutdown()


def _failed_load(collector):
    """Load states of which the second does not fit, and return each worker's weight afterwards."""
    states = collector.state_dict()
    for state, size in zip(states, (1, 2), strict=True):
        state["policy_state_dict"]["weight"] = torch.ones(size)
    with contextlib.suppress(ValueError):
        collector.load_state_dict(states)
    return [state["policy_state_dict"]["weight"].item() for state in collector.state_dict()]


def ray_evaluator_state(folder):
    """The returns after a save, and after its load."""
    _start_ray()
    env = functools.partial(workload.make_dumping_env, folder)
    made = Evaluator(env, policy_factory=workload.Witness, backend="ray", num_gpus=0, max_steps=3)
    try:
        made.evaluate()
        state, unbroken = made.state_dict(), made.evaluate()["eval/reward"]
        made.load_state_dict(state)
        made.trigger_eval(step=7)
        return unbroken, made.wait(120)["eval/reward"]
    finally:
        made.shutdown()


def exit_status():
    """Of a script that ends with a live collector. A forked child ends as a script does, and needs no imports."""

    def script():
        torch.multiprocessing.set_start_method("spawn", force=True)
        options = {"frames_per_batch": 4, "total_frames": 400, "launcher": "mp", "tcp_port": port}
        alive.append(iter(distributed.DistributedCollector([workload.make_env], workload.Witness(), **options)))
        next(alive[0])
        os.write(writer, b"!")
        sys.exit(3)

    alive, port, (reader, writer) = [], next(PORTS), os.pipe()
    child = torch.multiprocessing.get_context("fork").Process(target=lambda: (os.setsid(), script()))
    child.start()
    os.close(writer)
    try:
        assert os.read(reader, 1)
        child.join(60 if selection() else 1)
        return child.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()

"""Run torchrl's own scripts under ``run --sim``: python tools/scripts_on_sim.py TORCHRL_CHECKOUT [NAME ...]

No device is named. Each run is cut to a few batches and logs nowhere. A script passes if it exits with 0 and
has used the device.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_SHORT = "collector.total_frames=60 collector.frames_per_batch=20 logger.backend="
_OFF_POLICY = f"{_SHORT} collector.init_random_frames=20 optim.batch_size=8 replay_buffer.size=100 optim.utd_ratio=0.2"
_MUJOCO = f"{_OFF_POLICY} env.name=Pendulum-v1 env.max_episode_steps=10"
_MUJOCO += " env.library=gymnasium collector.env_per_collector=1"
_ON_POLICY = f"{_SHORT} env.env_name=Pendulum-v1 loss.mini_batch_size=10 logger.num_test_episodes=1"
_DQN = f"{_SHORT} collector.init_random_frames=20 buffer.batch_size=8 loss.num_updates=4 logger.num_test_episodes=1"
#: Hydra's overrides, by the script in sota-implementations.
IMPLEMENTATIONS = {
    "a2c/a2c_mujoco.py": _ON_POLICY,
    "cql/cql_online.py": f"{_OFF_POLICY} logger.eval_steps=10",
    "crossq/crossq.py": f"{_MUJOCO} network.critic_hidden_sizes=[32,32]",
    "ddpg/ddpg.py": _MUJOCO,
    "discrete_sac/discrete_sac.py": f"{_OFF_POLICY} env.max_episode_steps=10 env.library=gymnasium",
    "dqn/dqn_cartpole.py": _DQN,
    "dreamer_v3/dreamer_v3.py": "collector.total_frames=400",
    "iql/discrete_iql.py": f"{_OFF_POLICY} logger.eval_steps=10",
    "iql/iql_online.py": f"{_OFF_POLICY} logger.eval_steps=10",
    "ppo/ppo_mujoco.py": f"{_ON_POLICY} loss.ppo_epochs=2",
    "rnd/rnd_mujoco.py": f"{_ON_POLICY} loss.ppo_epochs=2",
    "sac/sac.py": _MUJOCO,
    "td3/td3.py": _MUJOCO,
    "tqc/tqc.py": _MUJOCO,
}
#: New values for top-level names, by the tutorial.
TUTORIALS = {
    "coding_ddpg.py": {
        "init_env_steps": 20,
        "env_per_collector": 2,
        "traj_len": 30,
        "total_frames": 120,
        "init_random_frames": 60,
        "update_to_data": 2,
    },
    "coding_ppo.py": {"total_frames": 128, "frames_per_batch": 64, "num_epochs": 1},
}


def shortened(tutorial: Path, values: dict[str, int]) -> str:
    text = tutorial.read_text()
    for name, value in values.items():
        text = re.sub(rf"^{name} = .*", f"{name} = {value}", text, flags=re.MULTILINE)
    # The tutorials have no main guard, so they ask for fork, and then choose the CPU even where there is a GPU.
    text = text.replace('set_start_method("fork")', 'set_start_method("spawn")')
    return f"if __name__ == '__main__':\n    exec(compile({text!r}, {tutorial.name!r}, 'exec'))\n"


def run(checkout: Path, name: str, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        if name in TUTORIALS:
            program = [Path(folder, name)]
            program[0].write_text(shortened(checkout / "tutorials/sphinx-tutorials" / name, TUTORIALS[name]))
        else:
            program = [checkout / "sota-implementations" / name, *IMPLEMENTATIONS[name].split(), *overrides]
        command = [sys.executable, "-m", "torchrl_devicefix", "run", "--sim", *program]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    summary = re.findall(r"torchrl-devicefix: (.*)", done.stderr)[-1:]
    passed = done.returncode == 0 and "".join(summary).startswith("Passed")
    print("pass" if passed else "FAIL", name, *summary, flush=True)
    if not passed:
        print(done.stderr[-6000:], file=sys.stderr, flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", default=[*IMPLEMENTATIONS, *TUTORIALS])
    parser.add_argument("--set", action="append", default=[], help="a further override, as compile.cudagraphs=True")
    options = parser.parse_args()
    results = [run(options.checkout.resolve(), name, options.set) for name in options.names]
    print(f"{sum(results)} of {len(results)} scripts pass")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

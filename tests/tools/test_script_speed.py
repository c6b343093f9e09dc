from tests.processes import ROOT, python

SCRIPT = """
import sys, torch, tqdm

weight = torch.randn(3, requires_grad=True)
optimizer, bar = torch.optim.SGD([weight], lr=0.1), tqdm.tqdm()
for _ in range(4):
    bar.update(1)
    (weight * ({factor})).sum().backward()
    optimizer.step()
"""


def test_final_weights_are_compared(tmp_path):
    for path, factor in {"sac/sac.py": "1", "dqn/dqn_cartpole.py": "'torchrl_devicefix' in sys.modules"}.items():
        (script := tmp_path / "sota-implementations" / path).parent.mkdir(parents=True)
        script.write_text(SCRIPT.format(factor=factor))
    done = python(ROOT / "tools" / "script_speed.py", tmp_path, "sac", "dqn_cartpole", check=False)
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:]]
    assert [(row[0], row[5]) for row in rows] == [("| sac", "equal"), ("| dqn_cartpole", "DIFFER")], done.stderr
    assert done.returncode == 1

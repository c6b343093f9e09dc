"""The pose against PyTorch's records of real GPUs. The whole of it takes a minute, so this is a seeded sample."""

import re

from tests.processes import ROOT, python


def test_a_sample_of_each_table_agrees():
    tool = ROOT / "tools" / "cuda_agreement.py"
    done = python("-m", "torchrl_devicefix", "run", "--sim", tool, "--sample", "20")
    tried = {table: int(count) for table, count in re.findall(r"^(.*): \d+ of (\d+) agree", done.stdout, re.MULTILINE)}
    assert tried["op_db dtypes"] > 200 and tried["module_db"] > 40 and tried["optim_db"] > 200

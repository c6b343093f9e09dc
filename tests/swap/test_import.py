"""What the import does, in fresh interpreters."""

import pytest

from tests.processes import run_code

NO_FIX_IS_LEFT_OUT = """
from torchrl_devicefix.swap.catalogue import all_fixes
due = [row for row in torchrl_devicefix.status() if all_fixes()[row.name].after in sys.modules]
assert len(due) > 3 and {row.state for row in due} <= {"active", "not needed"}, due
hook = LogValidationReward(record_interval=1, record_frames=1, policy_exploration=None)
assert hook.exploration_type.name == "DETERMINISTIC"
assert "devicefix" not in type(sys.modules["torchrl.envs"].__loader__).__module__
assert not sys.modules.get("ray.rllib") and not sys.modules.get("dm_control")  # torchrl imports ray itself
"""


def test_the_import_loads_no_heavy_library():
    run_code("""
        import sys, torchrl_devicefix
        assert {row.state for row in torchrl_devicefix.status()} <= {"waiting", "not needed"}
        torchrl_devicefix.patch(skip="recorder")
        assert not {"torch", "torchrl", "tensordict", "numpy", "ray"} & set(sys.modules)
    """)


def test_the_environment_variable_turns_the_swap_off():
    run_code(
        """
        import torchrl_devicefix
        assert {row.state for row in torchrl_devicefix.status()} == {"off"}
        torchrl_devicefix.patch()
        assert "off" not in {row.state for row in torchrl_devicefix.status()}
        """,
        TORCHRL_DEVICEFIX="0",
    )


@pytest.mark.parametrize(
    "imports",
    [
        "import torchrl_devicefix; from torchrl.trainers import LogValidationReward",
        "from torchrl.trainers import LogValidationReward; import torchrl_devicefix",
        "from torchrl_devicefix import *; import torchrl_devicefix; from torchrl.trainers import LogValidationReward",
    ],
    ids=["plugin first", "torchrl first", "drop-ins first"],
)
def test_any_order_of_imports(imports):
    run_code(f"import sys; {imports}\n{NO_FIX_IS_LEFT_OUT}")


def test_the_optional_libraries_may_be_absent():
    optional = ["dm_control", "dm_env", "mujoco", "gymnasium", "hydra", "omegaconf", "ray", "submitit"]
    hide = f"sys.modules.update(dict.fromkeys({optional}))"
    run_code(f"import sys; {hide}; from torchrl_devicefix import *; import torchrl_devicefix\n{NO_FIX_IS_LEFT_OUT}")

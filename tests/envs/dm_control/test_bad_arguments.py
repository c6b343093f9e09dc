import pytest
from torchrl.envs import DMControlEnv, DMControlWrapper

from tests.envs.dm_control.helpers import Walk

BAD = [("seed", "None"), ("seed", -1), ("seed", 1.5), ("frame_skip", 0), ("frame_skip", -2), ("frame_skip", "2")]


@pytest.mark.parametrize(("name", "value"), BAD)
@pytest.mark.parametrize(
    "build",
    [
        lambda **options: DMControlEnv("cartpole", "swingup", **options),
        lambda **options: DMControlWrapper(Walk(), **options),
        lambda **options: DMControlEnv("cartpole", "swingup").rebuild_with_kwargs(**options),
    ],
)
def test_the_error_names_the_argument(build, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* but got {value!r}"):
        build(**{name: value})

from .contract import ContractError as ContractError
from .envs import check_env as check_env
from .envs import check_transform as check_transform
from .losses import check_loss as check_loss
from .resuming import check_resume as check_resume
from .simulator.options import late_copies as late_copies
from .simulator.options import no_float64 as no_float64
from .simulator.registration import simulated_device as simulated_device

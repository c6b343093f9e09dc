from .contract import ContractError as ContractError
from .simulator.options import late_copies as late_copies
from .simulator.options import no_float64 as no_float64
from .simulator.registration import simulated_device as simulated_device

from .swap.switchboard import FixStatus as FixStatus
from .swap.switchboard import SkippedFixWarning as SkippedFixWarning
from .swap.switchboard import patch as patch
from .swap.switchboard import status as status
from .swap.switchboard import unpatch as unpatch
from .trainers.recorder.hook import LogValidationReward as LogValidationReward
from .trainers.recorder.hook import Recorder as Recorder

__version__: str

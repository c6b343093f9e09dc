from .swap.switchboard import FixStatus as FixStatus
from .swap.switchboard import SkippedFixWarning as SkippedFixWarning
from .swap.switchboard import patch as patch
from .swap.switchboard import status as status
from .swap.switchboard import unpatch as unpatch

__version__: str

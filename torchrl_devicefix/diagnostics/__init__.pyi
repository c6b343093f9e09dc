from .audits import audit as audit
from .mixed_devices import explain_mixed_devices as explain_mixed_devices
from .transfers import count_transfers as count_transfers

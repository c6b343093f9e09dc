from .audits import audit as audit
from .transfers import count_transfers as count_transfers

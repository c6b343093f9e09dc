"""A VideoRecorder's state holds the number of its next video."""

from __future__ import annotations

from typing import Any

from torchrl.record import VideoRecorder

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.transaction import on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "loggers.video_numbers",
    "A resumed VideoRecorder counts from 0 again, and overwrites the run's first videos.",
    remedy="It goes on with the next number.",
)
_NOTE = "videos"


class _Numbering(VideoRecorder):
    @fix(FIX)
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        upstream(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):  # a key of our own would stop stock from loading
            destination._metadata.setdefault(prefix[:-1], {})[_NOTE] = envelope.stamp(tag=self.tag, next=self.iter)

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        upstream(state, prefix, metadata, *args)
        # With another tag it is another recorder, as when an evaluation env takes the training env's statistics.
        if (note := envelope.note(metadata, _NOTE)) and note["tag"] == self.tag and note["next"] != self.iter:
            with transaction():
                guard_attributes(self, "iter")
                self.iter: int = note["next"]
                on_success(changed_results, FIX)

"""The dump of a StoreStorage, which upstream leaves empty. Like its state dict, it names the rows on the server."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from torchrl.data.replay_buffers import StoreStorage
from torchrl.data.replay_buffers.checkpointers import StorageCheckpointerBase

from torchrl_devicefix.data.layout import STATE
from torchrl_devicefix.swap import Upstream, fix

_FILE = "store.json"


class SavedStore(StoreStorage):
    @fix(STATE)
    def dumps(self: Any, upstream: Upstream, path: str | Path) -> None:
        if type(self.checkpointer) is not StorageCheckpointerBase:
            return upstream(path)
        Path(path).mkdir(exist_ok=True)
        saved = {"id": self.state_dict()["_td_id"], "length": len(self), "is_tensor": self._is_tensor}
        (Path(path) / _FILE).write_text(json.dumps(saved))
        return None

    @fix(STATE)
    def loads(self: Any, upstream: Upstream, path: str | Path) -> None:
        if (file := Path(path) / _FILE).exists():
            from tensordict.store import TensorDictStore

            saved = json.loads(file.read_text())
            if saved["id"] is not None:
                server = {"backend": self._backend, "host": self._host, "port": self._port, "db": self._db}
                self._storage = TensorDictStore.from_store(td_id=saved["id"], **server, **self._store_kwargs)
                self.initialized, self._is_tensor = True, saved["is_tensor"]
            self._len = saved["length"]
        upstream(path)

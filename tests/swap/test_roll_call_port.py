"""Where the driver listens for its submitit jobs."""

from pathlib import Path

import pytest
from torch import distributed

from torchrl_devicefix.cluster.distributed import _open_store


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_the_store_listens_only_on_the_given_address():
    store = _open_store("127.0.0.1")
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{store.port:04X}")]
    assert listening == [f"0100007F:{store.port:04X}"]
    distributed.TCPStore("127.0.0.1", store.port).set("1", "here")
    assert store.get("1") == b"here"

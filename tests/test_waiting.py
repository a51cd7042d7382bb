"""How the client waits for its tasks, on a cluster of threads on loopback."""

import threading
import time

import pytest
from distributed import Client, LocalCluster

from eclad_rapids import RunError
from eclad_rapids.execution import cluster, dask_session
from eclad_rapids.execution.job import Job

RELEASED, TRANSFERS = threading.Event(), []


@pytest.fixture
def session(tmp_path, monkeypatch):
    for name in ("_POLL_SECONDS", "_GRACE_SECONDS", "_HUNG_SECONDS"):
        monkeypatch.setattr(dask_session, name, 0.2)
    monkeypatch.setattr(dask_session, "_HUNG_FACTOR", 2)
    options = cluster.cluster_options("cpu", 1)
    with (
        LocalCluster(processes=False, protocol="tcp", **options) as workers,
        Client(workers, set_as_default=False) as client,
        cluster.DaskPool(client, "cpu").session(Job(command="test", path=tmp_path)) as session,
    ):
        RELEASED.clear()
        yield session
        RELEASED.set()


def _arrive():
    TRANSFERS.append(1)
    time.sleep(1)
    return "arrived", []


class SlowToSend:
    def __reduce__(self):
        return _arrive, ()


def _send_slowly(_worker):
    return SlowToSend()


def _hang_on_block_two(_worker, block):
    return RELEASED.wait(60) if block == 2 else block


def _take_a_while(_worker):
    return RELEASED.wait(1.5)


def test_a_slow_transfer_is_not_started_again(session):
    assert session.call(_send_slowly)[0] == "arrived"
    assert len(TRANSFERS) == 1


def test_a_task_that_hangs_ends_the_run_but_a_long_one_of_its_own_kind_does_not(session):
    assert session.call(_take_a_while) is False
    with pytest.raises(RunError, match="far longer than its like"):
        list(session.map(_hang_on_block_two, range(3)))

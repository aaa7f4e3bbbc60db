"""Runs the programs in processes/, which each need a JAX of their own."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

TESTS = pathlib.Path(__file__).parent


def start(program, *args, **environment):
    path = os.pathsep.join(
        filter(
            None, [str(TESTS.parent), str(TESTS.parent / "support"), os.environ.get("PYTHONPATH")]
        )
    )
    return subprocess.Popen(
        [sys.executable, TESTS / "processes" / f"{program}.py", *map(str, args)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    """Their outputs. The time limit only turns a deadlock into a failure."""
    try:
        streams = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, streams, strict=True):
        assert process.returncode == 0, errors[-3000:]
    return [output for output, _ in streams]


def test_two_processes_get_the_one_process_result():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for output in finish(*(start("two_hosts", port, rank) for rank in range(2))):
        assert "agreed on 2 processes" in output


def test_64_devices():
    assert "agreed on 64 devices" in finish(start("many_devices"))[0]


def test_more_devices_than_cores_cannot_starve_the_pool():
    assert "finished" in finish(start("crowded_pool"))[0]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs sched_setaffinity")
def test_bits_do_not_depend_on_the_thread_count():
    # XLA's pool has a thread for each core or each device, whichever are more.
    digests = finish(*(start("digest", threads) for threads in (1, 2, 7, 32)))
    assert len(digests[0]) > 64 and len(set(digests)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_and_scratch_small():
    # Or glibc keeps a drifting few megabytes of freed results, which would hide a small leak.
    assert "flat" in finish(start("memory", MALLOC_MMAP_THRESHOLD_="65536"))[0]

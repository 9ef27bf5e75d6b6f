"""Several devices, and several processes."""

import socket

import pytest

from tests.frontends.support import output_of, python

MANUAL, SHARDED = "tests.frontends.on_devices", "tests.frontends.on_meshes"
TRAINING = ["data", "fsdp", "tensor", "mixed", "scan"]
OF_RANKS = ["check_data_parallel", "check_the_device_that_is_compiled_for", "check_one_rank_compiles"]


def test_four_cpu_devices():
    printed = output_of(python("-m", MANUAL))
    assert "check_data_parallel passed" in printed
    assert "check_tensor_parallel passed" in printed


def test_sharded_programs():
    assert "check_the_switch passed" in output_of(python("-m", SHARDED))


@pytest.mark.slow
def test_sharded_training():
    assert output_of(python("-m", SHARDED, *TRAINING)).count("passed") == len(TRAINING)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "checks"), [(MANUAL, OF_RANKS), (SHARDED, TRAINING)])
def test_two_processes_on_loopback(program, checks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--address=127.0.0.1:{probe.getsockname()[1]}"
    processes = [python("-m", program, *checks, address, f"--rank={rank}", no_proxy="127.0.0.1") for rank in range(2)]
    try:
        assert all(output_of(process).count("passed") == len(checks) for process in processes)
    finally:
        for process in processes:
            process.kill()

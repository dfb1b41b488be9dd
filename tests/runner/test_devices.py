"""What depends on how JAX starts, each in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import zoo_bridge as zb
from zoo_bridge.core.memory import require_memory

HERE = Path(__file__).parent


def run(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "XLA_" not in name}
    result = subprocess.run(
        [sys.executable, *arguments],
        env={**inherited, **variables},
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_copies_on_several_devices():
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE / "sharded.py")
    passed = 5 if importlib.util.find_spec("sb3_contrib") else 4
    assert f"{passed} passed" in run(*arguments, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, "None"),
    ],
)
def test_jax_claims_no_gpu_memory_ahead_unless_the_user_says_so(variables, expected):
    program = "import os, zoo_bridge; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert run("-c", program, **variables).strip() == expected


def test_it_is_noticed_when_jax_has_started_with_its_own_memory_setting():
    program = "import jax; {}; from zoo_bridge import _process; print(_process.jax_preallocates)"
    found = [run("-c", program.format(first)).strip() for first in ("pass", "jax.devices()")]
    assert found == ["False", "True"]


class Accelerator(NamedTuple):
    """All that the check reads of a device, for a machine that has only a CPU."""

    gibibytes: int

    def memory_stats(self):
        return {"bytes_limit": self.gibibytes * 2**30}


def test_the_device_and_the_host_must_each_hold_their_share():
    small, vast = Accelerator(1), Accelerator(2**30)
    require_memory("num_envs", 8, 2**50, [vast], on_host=2**20)
    require_memory("num_envs", 8, 2**31, [small, small])
    for devices in ([small], [small, vast]):
        with pytest.raises(zb.ZooBridgeError, match="GiB of device memory"):
            require_memory("num_envs", 8, 2**32, devices)
    for needed, devices, on_host in ((0, [vast], 2**50), (2**50, (), 0)):
        with pytest.raises(zb.ZooBridgeError, match="GiB of memory"):
            require_memory("num_envs", 8, needed, devices, on_host=on_host)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_fork_works_before_jax_starts_and_fails_at_once_after():
    program = """
import os, signal, zoo_bridge as zb

def forked(call):
    if os.fork():
        return os.wait()
    signal.alarm(200)
    try:
        call()
        print("works", flush=True)
    except zb.ZooBridgeError as error:
        print("spawn" in str(error), flush=True)
    os._exit(0)

forked(lambda: zb.to_parallel("zoo/matrix").reset())
env = zb.to_parallel("zoo/matrix")
env.reset()
forked(lambda: zb.make("zoo/matrix"))
forked(lambda: env.step(dict.fromkeys(env.agents, 0)))
"""
    assert run("-c", program).split() == ["works", "True", "True"]

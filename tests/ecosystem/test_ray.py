"""Ray starts only in a network namespace, so the tests themselves are in on_two_nodes.py."""

from pathlib import Path

from tests.ecosystem.consumers import require, run_isolated

require("ray")


def test_a_cluster_of_two_nodes():
    tests = Path(__file__).with_name("on_two_nodes.py")
    # Capturing only Python's streams keeps the last words of a crash in Ray.
    output = run_isolated("-m", "pytest", "-q", "--capture=sys", tests, seconds=1200)
    print(output)
    assert " passed" in output
    assert " skipped" not in output

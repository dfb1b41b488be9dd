"""What `import zoo_bridge` loads and registers. Each case needs an interpreter of its own."""

import graphlib
import importlib
import subprocess
import sys

import grimp
import pytest

import zoo_bridge as zb

SUITES = {"brax", "gymnax", "jaxmarl", "jumanji", "pgx"}
OPTIONAL = SUITES | {"matplotlib", "pygame", "ray", "stable_baselines3", "torch"}
HEAVY = OPTIONAL | {"gymnasium", "jax", "numpy", "pettingzoo", "scipy"}


def packages_after(code):
    """The top-level packages that are loaded once `code` has run without a warning."""
    program = f"{code}\nimport sys; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stdout.split()}


@pytest.mark.parametrize("module", ["zoo_bridge", "zoo_bridge.cli"])
def test_importing_loads_nothing_heavy(module):
    assert not packages_after(f"import {module}") & HEAVY


def test_the_public_names_and_a_built_in_game_load_no_extra():
    loaded = packages_after(
        "from zoo_bridge import *\n"
        "import zoo_bridge.league, zoo_bridge.policies, zoo_bridge.selfplay\n"
        "import zoo_bridge.adapters.jumanji\n"
        "to_parallel('zoo/matrix')"
    )
    assert "jax" in loaded
    assert not loaded & OPTIONAL


@pytest.mark.parametrize(
    "imports",
    [
        "import zoo_bridge, gymnasium, pettingzoo",
        "import zoo_bridge, pettingzoo, gymnasium",
        "import gymnasium, zoo_bridge, pettingzoo",
        "import gymnasium, pettingzoo, zoo_bridge",
        # Looking for a package does not use up the registration.
        "import zoo_bridge, importlib.util as u; u.find_spec('gymnasium'); import pettingzoo",
    ],
)
def test_ids_are_registered_in_any_order_of_imports(imports):
    loaded = packages_after(
        f"{imports}\n"
        "import gymnasium, importlib.machinery, pettingzoo\n"
        "gymnasium.spec('jumanji/Snake-v1')\n"
        "pettingzoo.spec('aec', 'pgx/chess')\n"
        "pettingzoo.spec('parallel', 'jaxmarl/MPE_simple_spread_v3')\n"
        "assert type(gymnasium.__loader__) is importlib.machinery.SourceFileLoader"
    )
    assert not loaded & (OPTIONAL | {"jax"})


def test_the_module_prefix_imports_and_registers():
    loaded = packages_after(
        "import gymnasium\n"
        "assert gymnasium.make_vec('zoo_bridge:zoo/matrix', num_envs=3).num_envs == 6"
    )
    assert not loaded & (OPTIONAL | {"pydantic"})


def test_names_resolve_on_first_use():
    assert set(zb.__all__) <= set(dir(zb))
    assert zb.make is importlib.import_module("zoo_bridge.suites.registry").make
    assert zb.league is importlib.import_module("zoo_bridge.league")
    for name in ("to_nowhere", "__main__", "core.env"):
        with pytest.raises(AttributeError, match=name):
            getattr(zb, name)


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count, and so do longer cycles."""
    graph = grimp.build_graph("zoo_bridge", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises with the modules of a cycle

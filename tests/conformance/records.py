"""What the conformance suite saw of each id, kept for `write_page`."""

import itertools
import json
from pathlib import Path
from urllib.parse import quote

from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from zoo_bridge.core.spaces import space_leaves

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "conformance"


def path_of(env_id):
    return FOLDER / f"{quote(env_id, safe='')}.json"


def write(env_id, **facts):
    FOLDER.mkdir(parents=True, exist_ok=True)
    path_of(env_id).write_text(json.dumps(facts))


def read(env_id):
    return json.loads(path_of(env_id).read_text())


def in_brief(space):
    """A space in a few characters, for a table."""
    if isinstance(space, Dict | Tuple):
        return f"{type(space).__name__} of {len(space_leaves(space))}"
    if isinstance(space, Discrete):
        return f"Discrete({space.n})"
    if isinstance(space, MultiDiscrete):
        sizes = space.nvec.ravel().tolist()
        alike = len(sizes) > 1 and len(set(sizes)) == 1
        return f"MultiDiscrete({f'[{sizes[0]}] * {len(sizes)}' if alike else sizes})"
    return f"{space.dtype if isinstance(space, Box) else 'MultiBinary'}{list(space.shape)}"


def by_agent(space_of, agents):
    """The agents' spaces in their order, with equal neighbours named once."""
    return [brief for brief, _ in itertools.groupby(in_brief(space_of(a)) for a in agents)]

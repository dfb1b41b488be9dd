"""What counts as having no mask."""

import pytest
from gymnasium.spaces import Discrete

from zoo_bridge.core.masks import full_mask


def test_only_an_agent_without_an_entry_may_do_anything():
    masks = {"masked": [True, False, True], "forgotten": None}
    assert full_mask(Discrete(3), masks, "masked").tolist() == [True, False, True]
    assert full_mask(Discrete(3), masks, "free").tolist() == [True, True, True]
    with pytest.raises(ValueError, match="None"):
        full_mask(Discrete(3), masks, "forgotten")

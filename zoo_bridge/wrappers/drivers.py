"""`VecEnv` and `AutoReset`: marks on a stack, which `Wrapper` carries out around all of it."""

from zoo_bridge.core import Env, Wrapper


class _Driver(Wrapper):
    changes_play = False

    def plain(self) -> Env:
        return self.env.plain()


class VecEnv(_Driver):
    """The whole protocol over a leading axis of copies, one for each key that it is given.

    In an adapter, which has its own number of copies, it changes nothing.
    """

    batched = True


class AutoReset(_Driver):
    """When an episode ends, gives its rewards, flags and infos with the next one's observation.

    `info["final_observation"]` holds the observation from before the reset, and
    `info["final_global_state"]` the global state where the game has one. In an adapter, which
    resets as its API demands, it changes nothing.
    """

    auto_resets = True

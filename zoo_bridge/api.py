"""The one-line entry points. Each takes an id, a `zb.Env` or an upstream environment object.

A consumer's library is imported only when its adapter is asked for.
"""

from typing import TYPE_CHECKING, Any, cast

from gymnasium.vector import AutoresetMode

from zoo_bridge import conformance
from zoo_bridge.adapters.gymnasium import GymnasiumAdapter, VectorAdapter
from zoo_bridge.adapters.parallel_vector import ParallelVectorAdapter
from zoo_bridge.conformance import CheckReport
from zoo_bridge.core.errors import import_extra
from zoo_bridge.runner.placement import Devices
from zoo_bridge.suites.registry import wrap

if TYPE_CHECKING:
    from zoo_bridge.adapters.jumanji.view import JumanjiView
    from zoo_bridge.adapters.pettingzoo import AECAdapter, ParallelAdapter
    from zoo_bridge.adapters.sb3 import SB3Adapter
    from zoo_bridge.adapters.torchrl import TorchRLAdapter


def to_parallel(
    env: object,
    *,
    render_mode: str | None = None,
    strict: bool = False,
    numeric_infos: bool = False,
) -> "ParallelAdapter":
    """The game as a `pettingzoo.ParallelEnv`.

    In a turn-based game, `info["active_agent"]` names who is to move; other actions are ignored.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        render_mode: None, `"rgb_array"` or `"human"`.
        strict: Refuse an action that its mask rules out, instead of leaving it to the game.
        numeric_infos: Keep only infos that are numbers or arrays and come with every step, as
            TorchRL needs: no `active_agent`, no `opponent_id` and no tuples of masks.

    Returns:
        An environment whose observations, rewards, flags and infos are dicts by agent.

    Examples:
        >>> env = to_parallel("zoo/rock_paper_scissors")
        >>> observations, infos = env.reset(seed=0)
        >>> env.step({"player_0": 0, "player_1": 1})[1]
        {'player_0': -1.0, 'player_1': 1.0}
    """
    from zoo_bridge.adapters.pettingzoo import ParallelAdapter

    return ParallelAdapter(wrap(env), render_mode, strict, numeric_infos)


def to_aec(
    env: object,
    *,
    render_mode: str | None = None,
    strict: bool = False,
    numeric_infos: bool = False,
) -> "AECAdapter":
    """The game as a `pettingzoo.AECEnv`, in its true turn order.

    In a simultaneous game, actions are held until the last agent has chosen.

    Args:
        env: As for `to_parallel`, and so are the other arguments.

    Returns:
        An environment that is stepped one agent at a time.
    """
    from zoo_bridge.adapters.pettingzoo import AECAdapter

    return AECAdapter(wrap(env), render_mode, strict, numeric_infos)


def to_gymnasium(
    env: object, *, render_mode: str | None = None, strict: bool = False
) -> GymnasiumAdapter:
    """A one-agent game as a `gymnasium.Env`.

    Args:
        env: As for `to_parallel`, and so are the other arguments.

    Returns:
        An environment whose `action_masks()` serves MaskablePPO.

    Raises:
        IncompatibleError: The game has several agents.
    """
    return GymnasiumAdapter(wrap(env), render_mode, strict)


def to_vector(
    env: object,
    num_envs: int,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    *,
    render_mode: str | None = None,
    strict: bool = False,
    global_state: bool = False,
    array: str = "numpy",
    devices: Devices = None,
) -> VectorAdapter:
    """The game as a `gymnasium.vector.VectorEnv`, with a slot for each agent of each game.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        num_envs: The number of sub-environments. The result's `num_envs` is that times the agents.
        autoreset_mode: Any of Gymnasium's three.
        render_mode: None, `"rgb_array"` or `"human"`.
        strict: Refuse an action that its mask rules out, instead of leaving it to the game.
        global_state: Add `info["global_state"]`, for a centralized critic.
        array: `"numpy"`, or `"jax"` or `"torch"` for arrays that stay on the device.
        devices: The JAX devices that share the sub-environments, or their number. Default: JAX's
            default device alone.

    Returns:
        A vectorized environment whose arrays have the shape `[num_envs * agents, ...]`. Row
        `i * agents + agent` belongs to that agent of sub-environment `i`.

    Examples:
        >>> import numpy as np
        >>> venv = to_vector("zoo/rock_paper_scissors", num_envs=2)
        >>> observations, infos = venv.reset(seed=0)
        >>> venv.step(np.array([0, 1, 0, 2]))[1].tolist()
        [-1.0, 1.0, 1.0, -1.0]
    """
    return VectorAdapter(
        wrap(env), num_envs, autoreset_mode, render_mode, strict, global_state, array, devices
    )


def to_parallel_vector(
    env: object,
    num_envs: int,
    autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    *,
    render_mode: str | None = None,
    strict: bool = False,
    global_state: bool = False,
    array: str = "numpy",
    devices: Devices = None,
) -> ParallelVectorAdapter:
    """PettingZoo's parallel API, vectorized: dicts by agent, with a row for each sub-environment.

    This is for trainers with a network for each agent, such as skrl's. The agents' spaces may
    differ. All agents of an episode end together: one that is out before then gets rewards of 0,
    and `infos[agent]["active"]` is False for it.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        num_envs: The number of sub-environments.
        autoreset_mode: By default, a finished episode is reset in the same step, and its last
            observation is that row of `infos[agent]["final_obs"]`.
        render_mode: As for `to_vector`, and so are the other arguments.

    Returns:
        A vectorized environment whose arrays have the shape `[num_envs, ...]`.

    Examples:
        >>> env = to_parallel_vector("zoo/rock_paper_scissors", num_envs=2)
        >>> observations, infos = env.reset(seed=0)
        >>> env.step({"player_0": [0, 2], "player_1": [1, 1]})[1]["player_0"].tolist()
        [-1.0, 1.0]
    """
    return ParallelVectorAdapter(
        wrap(env), num_envs, autoreset_mode, render_mode, strict, global_state, array, devices
    )


def to_torchrl(env: object, num_envs: int, *, strict: bool = False) -> "TorchRLAdapter":
    """The game as a batched TorchRL environment, with a group of agents for each team.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        num_envs: The number of sub-environments, which is the result's batch size.
        strict: Refuse an action that its mask rules out, instead of leaving it to the game.

    Returns:
        A `torchrl.envs.EnvBase`. `group_map` names the agents of each group, and a group's tensors
        have the shape `[num_envs, agents, ...]`.
    """
    import_extra("torchrl", "torchrl", "to_torchrl")
    from zoo_bridge.adapters.torchrl import TorchRLAdapter

    return TorchRLAdapter(
        to_parallel_vector(env, num_envs, AutoresetMode.DISABLED, strict=strict, array="torch")
    )


def to_sb3(
    env: object,
    num_envs: int,
    seed: int | None = None,
    *,
    render_mode: str | None = None,
    strict: bool = False,
    global_state: bool = False,
    monitor: bool = True,
    devices: Devices = None,
) -> "SB3Adapter":
    """The game as a Stable-Baselines3 `VecEnv`, in spaces that SB3 can learn on.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        num_envs: The number of sub-environments. The result's `num_envs` is that times the agents.
        seed: Sub-environment `i` is seeded `seed + i` at the first reset, as in SB3. Runs seeded 0
            and 1 thus share all but one: space the seeds of independent runs by `num_envs` or more.
        render_mode: None, `"rgb_array"` or `"human"`.
        strict: Refuse an action that its mask rules out, instead of leaving it to the game.
        global_state: Add `info["global_state"]`, and `info["terminal_global_state"]` at an end.
        monitor: Report `info["episode"]` from the game's raw rewards, as SB3's `Monitor` does.
        devices: As for `to_vector`.

    Returns:
        A `VecEnv` with rows as in `to_vector`. One model plays all agents: parameter sharing.
        If the game keeps observation statistics, SB3 sees them as those of a `VecNormalize`.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> venv = to_sb3("zoo/rock_paper_scissors", num_envs=4)
        >>> PPO("MlpPolicy", venv, n_steps=8).learn(64).num_timesteps
        64
    """
    import_extra("stable_baselines3", "sb3", "to_sb3")
    from zoo_bridge.adapters.sb3 import SB3Adapter
    from zoo_bridge.adapters.sb3_guards import observation_normalizer
    from zoo_bridge.adapters.sb3_statistics import StatisticsAsVecNormalize

    adapter = SB3Adapter(
        wrap(env), num_envs, seed, render_mode, strict, global_state, monitor, devices
    )
    if observation_normalizer(adapter.game) is None:
        return adapter
    return cast(SB3Adapter, StatisticsAsVecNormalize(adapter))  # which has all its methods


def to_jumanji(env: object, global_state: bool = False) -> "JumanjiView":
    """The game as a `jumanji.Environment`, in the shape that Mava systems expect.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        global_state: Add the global state to the observation, repeated for each agent.

    Returns:
        A pure JAX environment whose arrays have a leading axis of agents.
    """
    import_extra("jumanji", "jumanji", "to_jumanji")
    from zoo_bridge.adapters.jumanji.view import JumanjiView

    return JumanjiView(wrap(env), global_state)


def check(env: object, **options: Any) -> CheckReport:
    """Play random legal episodes, and report in plain words where a game breaks the protocol.

    Args:
        env: An id, a `zb.Env` or an upstream environment object.
        **options: Those of `zoo_bridge.conformance.check`.

    Returns:
        What was checked, and the problems that were found.

    Raises:
        CheckError: There is a problem, unless `raise_on_problems=False`.
    """
    return conformance.check(wrap(env), **options)

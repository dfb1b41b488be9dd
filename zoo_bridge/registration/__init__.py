"""Our ids in the registries of Gymnasium and PettingZoo.

Importing those two takes longer than all the rest of `zoo-bridge --help`, so each registry is
filled when somebody else imports its library. Nothing here imports JAX or a suite.
"""

from collections.abc import Iterable
from functools import partial
from types import ModuleType

from zoo_bridge._process import when_imported

__all__ = ["register", "registered_id"]

_ENTRY_POINTS = "zoo_bridge.registration.entry_points"
# Written out, so that registering them imports no suite. A test compares them with the suites' own.
_NAMES = {
    "zoo": """
        kuhn_poker leduc_poker matrix rock_paper_scissors
    """,
    "jaxmarl": """
        MPE_simple_v3 MPE_simple_adversary_v3 MPE_simple_crypto_v3 MPE_simple_push_v3
        MPE_simple_reference_v3 MPE_simple_speaker_listener_v4 MPE_simple_spread_v3
        MPE_simple_tag_v3 MPE_simple_world_comm_v3 MPE_simple_facmac_v1 MPE_simple_facmac_3a_v1
        MPE_simple_facmac_6a_v1 MPE_simple_facmac_9a_v1 SMAX HeuristicEnemySMAX
        LearnedPolicyEnemySMAX ant_4x2 halfcheetah_6x1 hopper_3x1 humanoid_9|8 walker2d_2x3
        overcooked overcooked_v2 hanabi storm storm_2p storm_np coin_game switch_riddle jaxnav
        JaxRobotarium_arctic_transport JaxRobotarium_discovery JaxRobotarium_foraging
        JaxRobotarium_material_transport JaxRobotarium_navigation JaxRobotarium_predator_prey
        JaxRobotarium_rware JaxRobotarium_warehouse
    """,
    "pgx": """
        2048 animal_shogi backgammon bridge_bidding chess connect_four gardner_chess go_19x19
        go_9x9 hex kuhn_poker leduc_holdem minatar-asterix minatar-breakout minatar-freeway
        minatar-seaquest minatar-space_invaders othello shogi sparrow_mahjong tic_tac_toe
    """,
    "jumanji": """
        BinPack-v2 CVRP-v1 Cleaner-v0 Connector-v3 FlatPack-v0 Game2048-v1 GraphColoring-v1
        JobShop-v0 Knapsack-v1 LevelBasedForaging-v0 MMST-v0 Maze-v0 Minesweeper-v0 MultiCVRP-v0
        PacMan-v1 RobotWarehouse-v0 RubiksCube-partly-scrambled-v0 RubiksCube-v0
        SearchAndRescue-v0 SlidingTilePuzzle-v0 Snake-v1 Sokoban-v0 Sudoku-v0
        Sudoku-very-easy-v0 TSP-v1 Tetris-v0
    """,
    "gymnax": """
        CartPole-v1 Pendulum-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0 Snake-misc
        Asterix-MinAtar Breakout-MinAtar Freeway-MinAtar Seaquest-MinAtar SpaceInvaders-MinAtar
        Catch-bsuite DeepSea-bsuite MemoryChain-bsuite UmbrellaChain-bsuite
        DiscountingChain-bsuite MNISTBandit-bsuite SimpleBandit-bsuite FourRooms-misc
        MetaMaze-misc PointRobot-misc BernoulliBandit-misc GaussianBandit-misc Reacher-misc
        Swimmer-misc Pong-misc FrozenLake-misc
    """,
    "craftax": """
        Craftax-Symbolic-v1 Craftax-Pixels-v1 Craftax-Classic-Symbolic-v1
        Craftax-Classic-Pixels-v1
    """,
    "brax": """
        ant fast halfcheetah hopper humanoid humanoidstandup inverted_pendulum
        inverted_double_pendulum pusher reacher swimmer walker2d
    """,
    "playground": """
        AcrobotSwingup AcrobotSwingupSparse BallInCup CartpoleBalance CartpoleBalanceSparse
        CartpoleSwingup CartpoleSwingupSparse CheetahRun FingerSpin FingerTurnEasy FingerTurnHard
        FishSwim HopperHop HopperStand HumanoidRun HumanoidStand HumanoidWalk PendulumSwingup
        PointMass ReacherEasy ReacherHard SwimmerSwimmer6 WalkerRun WalkerStand WalkerWalk
    """,
    "navix": """
        Navix-SimpleCrossingS9N1-v0 Navix-SimpleCrossingS9N2-v0 Navix-SimpleCrossingS9N3-v0
        Navix-SimpleCrossingS11N5-v0 Navix-DistShift1-v0 Navix-DistShift2-v0 Navix-DoorKey-5x5-v0
        Navix-DoorKey-6x6-v0 Navix-DoorKey-8x8-v0 Navix-DoorKey-16x16-v0
        Navix-DoorKey-Random-5x5-v0 Navix-DoorKey-Random-6x6-v0 Navix-DoorKey-Random-8x8-v0
        Navix-DoorKey-Random-16x16-v0 Navix-Dynamic-Obstacles-5x5-v0
        Navix-Dynamic-Obstacles-5x5-Random-v0 Navix-Dynamic-Obstacles-6x6-v0
        Navix-Dynamic-Obstacles-6x6-Random-v0 Navix-Dynamic-Obstacles-8x8-v0
        Navix-Dynamic-Obstacles-16x16-v0 Navix-Empty-5x5-v0 Navix-Empty-6x6-v0 Navix-Empty-8x8-v0
        Navix-Empty-16x16-v0 Navix-Empty-Random-5x5-v0 Navix-Empty-Random-6x6-v0
        Navix-Empty-Random-8x8-v0 Navix-Empty-Random-16x16-v0 Navix-FourRooms-v0
        Navix-GoToDoor-5x5-v0 Navix-GoToDoor-6x6-v0 Navix-GoToDoor-8x8-v0 Navix-KeyCorridorS3R1-v0
        Navix-KeyCorridorS3R2-v0 Navix-KeyCorridorS3R3-v0 Navix-KeyCorridorS4R3-v0
        Navix-KeyCorridorS5R3-v0 Navix-KeyCorridorS6R3-v0 Navix-LavaGapS5-v0 Navix-LavaGapS6-v0
        Navix-LavaGapS7-v0
    """,
    "xminigrid": """
        XLand-MiniGrid-R1-9x9 XLand-MiniGrid-R1-11x11 XLand-MiniGrid-R1-13x13
        XLand-MiniGrid-R1-15x15 XLand-MiniGrid-R1-17x17 XLand-MiniGrid-R2-9x9
        XLand-MiniGrid-R2-11x11 XLand-MiniGrid-R2-13x13 XLand-MiniGrid-R2-15x15
        XLand-MiniGrid-R2-17x17 XLand-MiniGrid-R4-9x9 XLand-MiniGrid-R4-11x11
        XLand-MiniGrid-R4-13x13 XLand-MiniGrid-R4-15x15 XLand-MiniGrid-R4-17x17
        XLand-MiniGrid-R6-13x13 XLand-MiniGrid-R6-17x17 XLand-MiniGrid-R6-19x19
        XLand-MiniGrid-R9-16x16 XLand-MiniGrid-R9-19x19 XLand-MiniGrid-R9-25x25
        MiniGrid-BlockedUnlockPickUp MiniGrid-DoorKey-5x5 MiniGrid-DoorKey-6x6
        MiniGrid-DoorKey-8x8 MiniGrid-DoorKey-16x16 MiniGrid-Empty-5x5 MiniGrid-Empty-6x6
        MiniGrid-Empty-8x8 MiniGrid-Empty-16x16 MiniGrid-EmptyRandom-5x5 MiniGrid-EmptyRandom-6x6
        MiniGrid-EmptyRandom-8x8 MiniGrid-EmptyRandom-16x16 MiniGrid-FourRooms MiniGrid-LockedRoom
        MiniGrid-MemoryS8 MiniGrid-MemoryS16 MiniGrid-MemoryS32 MiniGrid-MemoryS64
        MiniGrid-MemoryS128 MiniGrid-Playground MiniGrid-Unlock MiniGrid-UnlockPickUp
    """,
    "funcenv": """
        CartPole-v0 CartPole-v1 Pendulum-v0 Blackjack-v0 CliffWalking-v0
    """,
}
KNOWN_IDS = tuple(f"{suite}/{name}" for suite, names in _NAMES.items() for name in names.split())


def registered_id(env_id: str) -> str:
    """The id that the two registries know a game by: ours, with `-` for the illegal `|`."""
    return env_id.replace("|", "-")


def register(*env_ids: str) -> None:
    """Register games with Gymnasium and PettingZoo, so that their `make` functions build them.

    `import zoo_bridge` registers the games of the known suites, so only a plug-in suite needs this.
    A library that is not imported yet gets the ids once it is.

    Args:
        *env_ids: Ids that `zb.make` takes. One that is registered already is left alone.

    Examples:
        >>> import gymnasium
        >>> register("my_suite/Maze-v0")
        >>> gymnasium.registry.pop("my_suite/Maze-v0").kwargs
        {'env_id': 'my_suite/Maze-v0'}
    """
    when_imported("gymnasium", partial(_with_gymnasium, env_ids))
    when_imported("pettingzoo", partial(_with_pettingzoo, env_ids))


def _with_gymnasium(env_ids: Iterable[str], gymnasium: ModuleType) -> None:
    for env_id in env_ids:
        if registered_id(env_id) not in gymnasium.registry:
            gymnasium.register(
                registered_id(env_id),
                entry_point=f"{_ENTRY_POINTS}:gymnasium_env",
                vector_entry_point=f"{_ENTRY_POINTS}:vector_env",
                kwargs={"env_id": env_id},
            )


def _with_pettingzoo(env_ids: Iterable[str], pettingzoo: ModuleType) -> None:
    registries = {"aec": pettingzoo.aec_registry, "parallel": pettingzoo.parallel_registry}
    for env_id in env_ids:
        name = pettingzoo.EnvSpec(registered_id(env_id)).id  # it reads `_v3` as `-v3`
        for api, registry in registries.items():
            if name not in registry:
                entry_point = f"{_ENTRY_POINTS}:{api}_env"
                pettingzoo.register(api, name, entry_point, kwargs={"env_id": env_id})


register(*KNOWN_IDS)

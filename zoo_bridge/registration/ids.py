"""The ids of the known suites, written out so that registering them imports no suite.

A test compares this table with what the suites themselves list.
"""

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
}

KNOWN_IDS = tuple(f"{suite}/{name}" for suite, names in _NAMES.items() for name in names.split())

"""MPE: particles that move, collide and talk."""

from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from jaxmarl import environments

from zoo_bridge._compat import inert_key
from zoo_bridge.core import PyTree, State
from zoo_bridge.core.errors import whole_number
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign.drawing import figure_to_rgb, square_plot
from zoo_bridge.suites._foreign.upstream import keyword_names, replaced_methods
from zoo_bridge.suites._foreign.values import to_gymnasium
from zoo_bridge.suites.jaxmarl.base import Family, Played, check_choice, expand_option

# What a scenario passes on to the base class, which ignores any other keyword.
_PHYSICS = (
    *("max_steps", "dt", "damping", "contact_force", "contact_margin", "u_noise", "c_noise"),
    *("mass", "rad", "collide", "accel", "max_speed", "moveable", "silent"),
)
_CHASE = ("rad", "collide", "accel", "max_speed")
_TALK = ("rad", "collide", "moveable", "silent")

# Each scenario, and the physics that it sets itself.
_SCENARIOS = {
    "MPE_simple_v3": (environments.SimpleMPE, ()),
    "MPE_simple_adversary_v3": (environments.SimpleAdversaryMPE, ("rad", "collide")),
    "MPE_simple_crypto_v3": (environments.SimpleCryptoMPE, _TALK),
    "MPE_simple_push_v3": (environments.SimplePushMPE, ("rad", "collide")),
    "MPE_simple_reference_v3": (environments.SimpleReferenceMPE, ("collide", "silent")),
    "MPE_simple_speaker_listener_v4": (environments.SimpleSpeakerListenerMPE, _TALK),
    "MPE_simple_spread_v3": (environments.SimpleSpreadMPE, ("rad", "collide")),
    "MPE_simple_tag_v3": (environments.SimpleTagMPE, _CHASE),
    "MPE_simple_world_comm_v3": (environments.SimpleWorldCommMPE, (*_CHASE, "silent")),
    "MPE_simple_facmac_v1": (environments.SimpleFacmacMPE, _CHASE),
    "MPE_simple_facmac_3a_v1": (environments.SimpleFacmacMPE, _CHASE),
    "MPE_simple_facmac_6a_v1": (environments.SimpleFacmacMPE, _CHASE),
    "MPE_simple_facmac_9a_v1": (environments.SimpleFacmacMPE, _CHASE),
}

# Upstream builds these with functions that take no option, not even a time limit.
_PRESETS = {
    f"MPE_simple_facmac_{3 * prey}a_v1": {
        "num_good_agents": prey,
        "num_adversaries": 3 * prey,
        "num_landmarks": 2 * prey,
        "score_function": "min",
    }
    for prey in (1, 2, 3)
}

# mpe2's counts, and the options of JaxMARL that each one sets.
_MPE2_COUNTS: dict[str, dict[str, tuple[str, ...]]] = {
    "MPE_simple_spread_v3": {"N": ("num_agents", "num_landmarks")},
    "MPE_simple_adversary_v3": {"N": ("num_good_agents", "num_obs")},
    "MPE_simple_tag_v3": {"num_good": ("num_good_agents",), "num_obstacles": ("num_obs",)},
    "MPE_simple_world_comm_v3": {"num_good": ("num_good_agents",), "num_obstacles": ("num_obs",)},
}


class Mpe(Family):
    """Upstream checks its limit before it counts the step, so it plays one step more."""

    games: ClassVar = {name: scenario for name, (scenario, _) in _SCENARIOS.items()}
    upstream_types = (environments.SimpleMPE,)
    extra_steps = 1

    def __init__(self, upstream: environments.SimpleMPE) -> None:
        # Where a step uses its key only for noise of size zero, that costs most of its time.
        self._noiseless = (
            type(upstream) in self.games.values()
            and type(upstream).step_env is environments.SimpleMPE.step_env
            and not replaced_methods(upstream)
            and not (np.any(upstream.u_noise) or np.any(upstream.c_noise))
        )
        super().__init__(upstream)
        prey = tuple(getattr(upstream, "good_agents", ()))
        hunters = tuple(agent for agent in self.agents if agent not in prey)
        if prey and hunters and set(prey) <= set(self.agents):
            self.teams = {"adversary": hunters, "agent": prey}

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        scenario, fixed = _SCENARIOS[name]
        counts = _MPE2_COUNTS.get(name, {})
        also = [*_PHYSICS, *counts]
        for alias in counts.keys() & options.keys():
            count = whole_number(alias, options.pop(alias), int(alias != "num_obstacles"), 2**12)
            expand_option(options, alias, dict.fromkeys(counts[alias], count))
        if "action_type" in keyword_names(scenario):
            also.append("continuous_actions")
            check_choice(options, "action_type", ["Discrete", "Continuous"])
            check_choice(options, "continuous_actions", [False, True])
            if "continuous_actions" in options:
                kind = "Continuous" if options.pop("continuous_actions") else "Discrete"
                expand_option(options, "continuous_actions", {"action_type": kind})
        check_choice(options, "score_function", ["sum", "min"])
        options = _PRESETS.get(name, {}) | options
        return cls(cls._construct(name, max_cycles, options, also=also, without=fixed))

    def _draw(self, state: State) -> np.ndarray:
        # Upstream's visualizer prints, and opens its figure through pyplot.
        from matplotlib.patches import Circle

        game, positions = self.upstream, np.asarray(state.p_pos)
        reach = max(1.5, 1.1 * float(np.abs(positions).max()))
        figure, axes = square_plot(5, xlim=(-reach, reach), ylim=(-reach, reach))
        axes.set_axis_off()
        entities = list(zip(positions, np.asarray(game.rad), game.colour, strict=False))
        for position, radius, colour in reversed(entities):  # agents on top of landmarks
            # The landmarks of simple_push and simple_crypto have no RGB colour.
            shade = np.asarray(colour) / 255 if np.shape(colour) == (3,) else "grey"
            axes.add_patch(Circle(position, radius, color=shade, alpha=0.8))
        messages = [
            f"{agent} says {np.argmax(message)}"
            for agent, message in zip(game.agents, np.asarray(state.c), strict=True)
            if message.any()
        ]
        figure.text(0.02, 0.98, "\n".join([f"Step {int(state.step)}", *messages]), va="top")
        return figure_to_rgb(figure)

    def _listed_agents(self) -> list[str]:
        # FACMAC lists its prey as agents, but moves them by script whatever they choose.
        scripted = isinstance(self.upstream, environments.SimpleFacmacMPE)
        return list(self.upstream.adversaries if scripted else self.upstream.agents)

    def _step_env(self, key: Array, state: State, actions: dict[str, PyTree]) -> tuple[PyTree, ...]:
        game = self.upstream
        idle = {agent: placeholder(to_gymnasium(game.action_space(agent))) for agent in game.agents}
        return game.step_env(inert_key() if self._noiseless else key, state, idle | actions)

    def _cut_off(self, played: Played) -> Array:
        return played.state.step > self.upstream.max_steps

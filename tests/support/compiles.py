"""Counts the programs that XLA is asked for, and has it compile them quickly."""

import contextlib
import dataclasses
import os

import jax
import jaxlib

_EVENT = "/jax/core/compile/backend_compile_duration"
_QUICK = "jax_disable_most_optimizations"
# XLA's older code generator, on one module, compiles sooner than what users have.
_QUICK_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


@dataclasses.dataclass
class Compiles:
    names: list = dataclasses.field(default_factory=list)

    @property
    def count(self):
        return len(self.names)


@contextlib.contextmanager
def counting_compiles():
    compiles = Compiles()

    def listen(event, duration, **details):
        if event == _EVENT:
            compiles.names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def compile_quickly():
    """Skip most optimisations from now on, also in subprocesses, which must round as we do."""
    quick = os.environ.setdefault(_QUICK.upper(), "true") == "true"
    jax.config.update(_QUICK, quick)
    if not quick or not jaxlib.__version__.startswith("0.10."):  # later ones lose that generator
        return
    flags = [f"--{name}={str(value).lower()}" for name, value in _QUICK_OPTIONS.items()]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


@contextlib.contextmanager
def quick_compiles(quick=True):
    """XLA's optimisation level 0, or without `quick` the one that users have."""
    before = jax.config.read(_QUICK)
    jax.config.update(_QUICK, quick)
    try:
        yield
    finally:
        jax.config.update(_QUICK, before)

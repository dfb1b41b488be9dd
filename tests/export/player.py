"""Plays an exported file where only NumPy and onnxruntime can be imported.

It reads `(path, steps)` from stdin, where a step holds the file's inputs but for the hidden state,
and writes the outputs of each step.
"""

import pickle
import sys

sys.modules.update(dict.fromkeys(["jax", "jaxlib", "torch", "zoo_bridge", "gymnasium"]))

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

path, episodes = pickle.load(sys.stdin.buffer)
session = onnxruntime.InferenceSession(path)
shapes = {port.name: port.shape for port in session.get_inputs()}
names = [port.name for port in session.get_outputs()]
results = []
for steps in episodes:
    hidden = None
    for inputs in steps:
        if "hidden_state" in shapes and hidden is None:
            hidden = np.zeros((len(inputs["agent"]), shapes["hidden_state"][1]), np.float32)
        given = {**inputs, "hidden_state": hidden}
        outputs = session.run(names, {name: given[name] for name in shapes})
        results.append(dict(zip(names, outputs, strict=True)))
        hidden = results[-1].pop("next_hidden_state", None)
pickle.dump(results, sys.stdout.buffer)

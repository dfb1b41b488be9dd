"""Plays an exported file. As a script, it does so where only NumPy and onnxruntime can be imported.

The script reads the arguments of `run_file` from stdin, and writes its result.
"""

import pickle
import sys

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["jax", "jaxlib", "torch", "zoo_bridge", "gymnasium"]))

import numpy as np
import onnxruntime


def run_file(path, episodes):
    """The outputs of each step, where a step holds the file's inputs but for the hidden state."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    shapes = {port.name: port.shape for port in session.get_inputs()}
    names, results = [port.name for port in session.get_outputs()], []
    for steps in episodes:
        hidden = None
        for inputs in steps:
            if "hidden_state" in shapes and hidden is None:
                hidden = np.zeros((len(inputs["agent"]), shapes["hidden_state"][1]), np.float32)
            given = {**inputs, "hidden_state": hidden}
            outputs = session.run(names, {name: given[name] for name in shapes})
            results.append(dict(zip(names, outputs, strict=True)))
            hidden = results[-1].pop("next_hidden_state", None)
    return results


if __name__ == "__main__":
    pickle.dump(run_file(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)

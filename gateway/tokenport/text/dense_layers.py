"""sentence-transformers' Dense modules, which the gateway applies to an engine's pooled vectors."""

import math
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from tokenport.text.model_files import read_json
from tokenport_adapters._common.tensor_files import read_floats
from tokenport_adapters.errors import LoadError

Rows = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[str, Callable[[Rows], Rows]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}
_POOLED = "sentence_embedding"
DENSE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_CONVERT = (
    "import sys, torch; from safetensors.torch import save_file;"
    "tensors = torch.load(sys.argv[1], map_location='cpu', weights_only=True);"
    "save_file({name: each.contiguous() for name, each in tensors.items()}, sys.argv[2])"
)


@dataclass(frozen=True, slots=True, eq=False)
class DenseLayer:
    weight: Rows
    bias: Rows | None
    activation: str
    residual: Rows | None
    """The matrix by which the input is added to the output, if it is."""
    normalizes_input: bool
    """Whether a Normalize module comes just before it."""

    @property
    def in_features(self) -> int:
        return int(self.weight.shape[1])

    @property
    def out_features(self) -> int:
        return int(self.weight.shape[0])

    def apply(self, rows: Rows) -> Rows:
        if self.normalizes_input:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        linear = rows @ self.weight.T
        output = _ACTIVATIONS[self.activation](linear if self.bias is None else linear + self.bias)
        return output if self.residual is None else output + rows @ self.residual.T


def load_dense_layer(folder: Path, normalizes_input: bool) -> DenseLayer:
    """Read a Dense module's folder, or raise `LoadError` with what it has that is not done."""
    stated, what = read_json(folder / "config.json"), f"its Dense module '{folder.name}'"
    path = str(stated.get("activation_function", "torch.nn.Tanh"))
    activation = path.rpartition(".")[2]
    if not path.startswith("torch.") or activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise LoadError(f"{what} has the activation {path}, which is none of torch's {known}")
    if {stated.get(f"module_{end}_name") or _POOLED for end in ("input", "output")} != {_POOLED}:
        raise LoadError(f"{what} acts on something other than the pooled vector")
    tensors = _read_weights(folder, what)
    shape = outputs, inputs = stated.get("out_features"), stated.get("in_features")
    wanted = {"linear.weight": shape, "linear.bias": (outputs,), "residual.weight": shape}
    if not stated.get("bias", True):
        del wanted["linear.bias"]
    if not stated.get("use_residual") or inputs == outputs:
        del wanted["residual.weight"]
    if (found := {name: each.shape for name, each in tensors.items()}) != wanted:
        raise LoadError(f"{what} has the weights {found}, but its config.json asks for {wanted}")
    weight, residual = tensors["linear.weight"], tensors.get("residual.weight")
    if stated.get("use_residual") and residual is None:
        residual = np.eye(len(weight), dtype=np.float32)
    return DenseLayer(weight, tensors.get("linear.bias"), activation, residual, normalizes_input)


def _read_weights(folder: Path, what: str) -> dict[str, Rows]:
    _, plain, pickled = (folder / name for name in DENSE_FILES)
    if plain.is_file():
        return read_floats(plain)
    if not pickled.is_file():
        raise LoadError(f"{what} has neither {plain.name} nor {pickled.name}")
    with TemporaryDirectory() as scratch:
        # Convert in another process, because the gateway never imports torch.
        converted = Path(scratch, plain.name)
        command = [sys.executable, "-P", "-c", _CONVERT, str(pickled), str(converted)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise LoadError(f"{what} has only {pickled.name}, which torch could not read ({cause})")
        return read_floats(converted)


def width_shows_layers(layers: tuple[DenseLayer, ...]) -> bool:
    """Return whether a server's vector of the final width must have been through all the layers.

    vLLM drops, with no error, layers that it cannot load, residuals and a Normalize in between.
    """
    widths = [layers[0].in_features, *(layer.out_features for layer in layers)]
    is_plain = not any(each.normalizes_input or each.residual is not None for each in layers)
    return is_plain and len(set(widths)) == len(widths)

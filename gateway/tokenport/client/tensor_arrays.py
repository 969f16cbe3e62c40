"""A reply's scores, logits, hidden states and attentions as arrays."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

TENSOR_NAMES = ("scores", "logits", "hidden_states", "attentions")


def tensor_to_array(tensor: Mapping[str, Any]) -> NDArray[np.float32]:
    """Return the array that a reply's `{"dtype", "shape", "data"}` holds."""
    kind = np.dtype(tensor["dtype"]).newbyteorder("<")
    return np.frombuffer(b64decode(tensor["data"]), kind).reshape(tensor["shape"]).astype("float32")


def arrays_of(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor_to_array(result[name]) for name in TENSOR_NAMES if result.get(name)}

"""Reads which experts a mixture-of-experts model routes each token to.

Every such model in transformers hands the routing to a module named `experts`, as its second
argument. So these are the experts that were used, whatever the router does to choose them.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from tokenport_adapters.local.sampling.arrays import Array

_EXPERTS = re.compile(r"\blayers\.(\d+)\.(?:\w+\.)*experts$")


class ExpertReader:
    def __init__(self, module: Any) -> None:
        named = ((_EXPERTS.search(name), each) for name, each in module.named_modules())
        self._modules = [(int(found[1]), each) for found, each in named if found]
        self._layers = getattr(module.config.get_text_config(decoder=True), "num_hidden_layers", 0)
        self._seen: list[tuple[int, Any]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the routing of one forward pass. Other passes do not pay for the hooks."""
        self._seen = []
        with ExitStack() as hooks:
            for layer, module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._note, layer)))
            yield

    def take(self, rows: int, columns: int) -> Array | None:
        """Return that pass's (rows, columns, layers, experts), or None if it cannot be told."""
        seen, self._seen = dict(self._seen), []
        shapes = {tuple(each.shape) for each in seen.values()}
        is_whole = len(seen) == len(self._modules) and max(seen, default=0) < self._layers
        if not (is_whole and len(shapes) == 1 and (shape := shapes.pop())[0] == rows * columns):
            return None
        result = np.zeros((rows, columns, self._layers, shape[1]), np.int32)
        for layer, experts in seen.items():
            result[:, :, layer] = experts.cpu().numpy().reshape(rows, columns, -1)
        return result

    def _note(self, layer: int, _: object, arguments: tuple[Any, ...]) -> None:
        chosen = arguments[1] if len(arguments) > 1 else None
        if isinstance(chosen, torch.Tensor) and chosen.ndim == 2 and not chosen.is_floating_point():
            self._seen.append((layer, chosen))

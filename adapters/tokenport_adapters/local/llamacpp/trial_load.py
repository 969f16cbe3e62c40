"""A child process that loads one GGUF file on trial, and replies with its facts or its error."""

from contextlib import suppress
from pathlib import Path

import llama_cpp

from tokenport_adapters._common.child_process import Channel
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.llamacpp import native
from tokenport_adapters.local.llamacpp.kv_overrides import KvOverrides
from tokenport_adapters.local.llamacpp.load import describe


def main() -> None:
    channel = Channel.to_parent()
    channel.send(None)
    file, overrides = channel.receive(tuple[str, KvOverrides])
    path = Path(file)
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers, params.check_tensors = 0, True
    try:
        channel.send(describe(native.open_model(path, params, overrides), path, 0))
    except LoadError as error:
        channel.send(str(error))


if __name__ == "__main__":
    with suppress(ConnectionError):
        main()

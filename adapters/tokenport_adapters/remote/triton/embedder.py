"""The contract of an embedding model: ids or text in, and one vector or one per token out."""

from tokenport_adapters._common.pooling import embedded, pool
from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Job, Step
from tokenport_adapters.remote.triton.contract import Contract
from tokenport_adapters.remote.triton.export import export_inputs, input_name, prompt_inputs
from tokenport_adapters.remote.triton.model_client import TritonModel


class Embedder(Contract):
    title = "embedding model"
    max_capabilities = frozenset({"embeddings", "pooling", "dense", "include_prompt"})

    @staticmethod
    def matches(model: TritonModel) -> bool:
        return bool(input_name(model) and _output_name(model))

    def known_inputs(self) -> set[str]:
        return prompt_inputs(self.model)

    async def probe(self) -> None:
        self.takes_text = input_name(self.model) != "input_ids"
        pooled = self.model.rank(_output_name(self.model)) < 3
        self.capabilities = frozenset({"embeddings"}) if pooled else self.max_capabilities

    async def embed(self, job: Job) -> Step:
        assert job.pooling
        name = _output_name(self.model)
        prompt = self.prompt_text(job) if self.takes_text else ""
        inputs = export_inputs(self.model, job, prompt)
        floats = (await self.model.infer_once(inputs, [name]))[name]
        if "pooling" not in self.capabilities:
            return embedded(floats)
        if floats.size % len(job.prompt):
            raise EngineError("it did not send a state for each token")
        states = floats.reshape(len(job.prompt), -1)
        return embedded(pool(states[job.pooling.skip :], job.pooling.mode))


def _output_name(model: TritonModel) -> str:
    floats = [name for name, tensor in model.outputs.items() if "FP" in tensor["data_type"]]
    known = ("sentence_embedding", "token_embeddings", "last_hidden_state")
    return next((name for name in known if name in floats), floats[0] if len(floats) == 1 else "")

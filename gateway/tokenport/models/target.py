"""What a request's `model` field names: a model, and perhaps an adapter and some replicas."""

from msgspec import Struct

from tokenport.control.desired_state import Lora
from tokenport.errors import ApiError, shorten
from tokenport.models.deployment import Deployment
from tokenport.models.model import Model
from tokenport.routing import refusals
from tokenport_adapters.protocol import Task


class Target(Struct, frozen=True):
    """A deployment, the name or tag of the replicas that a request is kept to, and its adapter."""

    deployment: Deployment
    label: str | None = None
    lora: Lora | None = None

    @property
    def model(self) -> Model:
        """The deployment's model, for a target that has passed `check_loaded`."""
        assert self.deployment.model
        return self.deployment.model

    @property
    def name(self) -> str:
        """The whole name, as in `model:lora@label`."""
        name = f"{self.deployment.name}:{self.lora.name}" if self.lora else self.deployment.name
        return name if self.label is None else f"{name}@{self.label}"

    @property
    def lora_key(self) -> str:
        return self.lora.key if self.lora else ""

    @property
    def will_soon_serve(self) -> bool:
        """Whether all that the target lacks is the end of an attach that is under way."""
        pool = self.deployment.pool
        is_finishing = not (self.deployment.model or any(each.local for each in pool.groups))
        return is_finishing or pool.is_attaching(self.label)

    def check_task(self, task: Task) -> None:
        name, own = self.deployment.name, self.deployment.task
        # Until its files are read, a model with the default task may turn out to transcribe.
        is_undecided = not self.deployment.model and (own, task) == ("generate", "transcribe")
        if own != task and not is_undecided:
            message = f"Model '{name}' has task: {own}, and this route needs task: {task}."
            message += " Send it sound, at /v1/audio/transcriptions." * (own == "transcribe")
            raise ApiError(message, "model", code="wrong_task")

    def check_loaded(self) -> None:
        deployment = self.deployment
        if not deployment.model:
            message = f"Model '{deployment.name}' is still loading."
            raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
        if not deployment.has_been_up:
            raise refusals.unavailable(deployment.name, deployment.pool.replicas)


def find_lora(deployment: Deployment, name: str, param: str | None) -> Lora:
    """Return the adapter of that name, or raise a 404 that names the request field `param`."""
    if (lora := (loras := deployment.desired.loras).get(name)) is None:
        problem = f"Model '{deployment.name}' has no adapter '{shorten(name)}'"
        message = f"{problem}. It has: {', '.join(loras) or 'none'}."
        raise ApiError(message, param, code="lora_not_found", status=404)
    return lora

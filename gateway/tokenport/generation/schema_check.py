"""Checks a finished output for what its schema asks and no grammar can hold."""

from msgspec.structs import replace

from tokenport.generation.delta import Delta
from tokenport.generation.plan import Plan


class SchemaCheck:
    """The check of one sequence, whose plan has a `checker`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._whole = plan, Delta(0)

    def add(self, delta: Delta) -> None:
        self._whole.text += delta.text
        self._whole.add_calls(list(map(replace, delta.calls)))

    async def finish(self, last: Delta) -> None:
        """Mark an output that ended by itself, and yet breaks its schema."""
        checker, whole = self._plan.checker, self._whole
        if not checker or last.finish_reason not in ("stop", "tool_calls") or last.stop_reason:
            return
        schemas = {each.tool: each for each in self._plan.output.schemas if each.original}
        calls: list[tuple[str | None, str]] = [(x.name, x.arguments) for x in whole.calls]
        for tool, text in calls or [(None, whole.text)]:
            if tool in schemas and (problem := await checker.violation(schemas[tool], text)):
                # Of OpenAI's reasons, only this and `length` keep its SDKs from parsing a reply.
                last.finish_reason, last.schema_error = "content_filter", problem
                return

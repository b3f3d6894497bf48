"""Validates an answer's JSON and each of its tool calls against their schemas once they are complete."""

from collections import defaultdict

from chiasm_core.errors import Unprocessable
from chiasm_gateway.answer.parsers import FinishReason
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.structured.grammar import ExpectedSchema
from chiasm_gateway.structured.sandboxed import SchemaSandbox


class Validator:
    def __init__(self, sandbox: SchemaSandbox, schemas: dict[str | None, ExpectedSchema]) -> None:
        """`schemas` is keyed by tool name, and by None for the response format."""
        self.sandbox = sandbox
        self.schemas = schemas
        self.texts: defaultdict[int, list[str]] = defaultdict(list)  # by choice
        self.arguments: defaultdict[int, list[str]] = defaultdict(list)  # of the current call, by choice

    async def add(
        self, choice: int, text: str, calls: list[ToolCallDelta], finish: FinishReason | None
    ) -> None:
        """Raises on a violation. Runs before a delta is sent, so no client sees invalid output finish."""
        for delta in calls:
            self.arguments[choice].append(delta.arguments)
            if delta.last:
                await self._check(delta.name, self.arguments.pop(choice), f"the call of {delta.name}")
        if None in self.schemas:
            self.texts[choice].append(text)
            if finish == "stop":
                await self._check(None, self.texts.pop(choice), "the answer")

    async def _check(self, name: str | None, pieces: list[str], subject: str) -> None:
        expected = self.schemas.get(name)
        if expected and (violation := await self.sandbox.violation(expected.schema, "".join(pieces))):
            raise Unprocessable(f"{subject} {violation}.", expected.where, "schema_violation")

"""Collects an answer's JSON and calls, and validates each when it is whole."""

from collections import defaultdict

from chiasm_core.errors import Unprocessable
from chiasm_gateway.answer.parsers import FinishReason
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.structured.grammar import ExpectedSchema
from chiasm_gateway.structured.sandboxed import SchemaSandbox


class Validator:
    def __init__(self, checks: SchemaSandbox, promises: dict[str | None, ExpectedSchema]) -> None:
        """`promises` are by tool, and under None for the text."""
        self.checks = checks
        self.promises = promises
        self.texts: defaultdict[int, list[str]] = defaultdict(list)  # by choice
        self.arguments: defaultdict[int, list[str]] = defaultdict(list)  # of each choice's open call

    async def add(
        self, choice: int, text: str, calls: list[ToolCallDelta], finish: FinishReason | None
    ) -> None:
        """Call it before these are sent, so that no client sees the end of what breaks its schema."""
        for piece in calls:
            self.arguments[choice].append(piece.arguments)
            if piece.last:
                await self._check(piece.name, self.arguments.pop(choice), f"the call of {piece.name}")
        if None in self.promises:
            self.texts[choice].append(text)
            if finish == "stop":
                await self._check(None, self.texts.pop(choice), "the answer")

    async def _check(self, name: str | None, pieces: list[str], subject: str) -> None:
        promise = self.promises.get(name)
        if promise and (violation := await self.checks.violation(promise.schema, "".join(pieces))):
            raise Unprocessable(f"{subject} {violation}.", promise.where, "schema_violation")

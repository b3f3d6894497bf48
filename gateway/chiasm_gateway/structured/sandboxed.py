"""Compiles and validates in child processes, since a schema can overflow the stack or stall a validator."""

import json
from dataclasses import dataclass
from typing import Any

from chiasm_core.errors import RequestError
from chiasm_core.protocol.keys import digest
from chiasm_core.store import MemoryStore
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.sandbox.pool import Sandbox

SECONDS, MEMORY = 10, 2**30  # to compile one request's schemas
VALIDATION_SECONDS = 30  # the job limits its own processor time more closely
CACHE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Prepared:
    schema: str  # to decode with; empty if the user's schema is invalid
    error: str  # why it cannot be enforced; empty if it can


class SchemaSandbox:
    def __init__(self, cache_seconds: float) -> None:
        self.compiler = Sandbox("chiasm_gateway.structured.compile_job", SECONDS, MEMORY, reuse=True)
        # A separate process, so that a finished answer does not wait for a schema that is slow to compile.
        self.validator = Sandbox(
            "chiasm_gateway.structured.validate_job", VALIDATION_SECONDS, MEMORY, reuse=True
        )
        self.known = MemoryStore(CACHE_BYTES, cache_seconds)

    async def prepare(self, schemas: list[tuple[str, bool]], where: str) -> list[Prepared]:
        """Takes each schema's JSON, and whether it is strict."""
        items = [f"[{schema}, {json.dumps(strict)}]" for schema, strict in schemas]
        return [Prepared(*result) for result in await self._each("prepare", items, where)]

    async def errors(self, grammars: list[str], where: str) -> list[str]:
        """Why each grammar cannot be enforced, or ""."""
        return await self._each("errors", [*map(json.dumps, grammars)], where)

    async def constraint(self, kind_and_value: str) -> tuple[str, bool]:
        """Compiles a constraint. Returns a rule's body, and whether its text may begin with a blank."""
        key = digest(["constraint", kind_and_value])
        if not (found := await self.known.get([key])):
            try:
                found = {key: await self.compiler.run(kind_and_value.encode(), function="constraint")}
            except JobFailed:
                raise JobRefused(f"it is too large or too deeply nested to compile in {SECONDS} s") from None
            await self.known.put(found)
        body, begins_blank = json.loads(found[key])
        return body, begins_blank

    async def violation(self, schema: str, answer: str) -> str:
        """How the answer breaks the schema, in words that follow "the answer", or ""."""
        encoded = schema.encode()
        try:
            return (await self.validator.run(encoded + answer.encode(), len(encoded))).decode()
        except JobFailed:
            return "could not be validated. Simplify its schema"

    async def _each(self, function: str, items: list[str], where: str) -> list[Any]:
        """Runs a job on each JSON item. Results are cached, since agents resend the same schemas."""
        keys = [digest([function, item]) for item in items]
        found = await self.known.get(keys)
        if new := {key: item for key, item in zip(keys, items, strict=True) if key not in found}:
            try:
                results = await self.compiler.run(f"[{','.join(new.values())}]".encode(), function=function)
            except JobFailed:
                raise RequestError(
                    f"the schema is too large or too deeply nested to compile in {SECONDS} s and "
                    f"{MEMORY // 2**20} MiB. Shorten its chains of $ref and lower its bounds on items.",
                    where,
                    "invalid_schema",
                ) from None
            found |= {key: json.dumps(x).encode() for key, x in zip(new, json.loads(results), strict=True)}
            await self.known.put(found)
        return [json.loads(found[key]) for key in keys]

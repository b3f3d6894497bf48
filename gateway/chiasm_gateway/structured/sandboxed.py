"""Runs the jobs on schemas, of which one can exhaust llguidance's stack or stall a validator."""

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
    schema: str  # to decode with; nothing if the user's cannot be read
    fault: str  # why it cannot be enforced


class SchemaSandbox:
    def __init__(self, cache_seconds: float) -> None:
        self.compiler = Sandbox("chiasm_gateway.structured.compile_job", SECONDS, MEMORY, reuse=True)
        # Its own, so that a finished answer does not wait for a schema that is slow to compile.
        self.validator = Sandbox(
            "chiasm_gateway.structured.validate_job", VALIDATION_SECONDS, MEMORY, reuse=True
        )
        self.known = MemoryStore(CACHE_BYTES, cache_seconds)

    async def prepare(self, schemas: list[tuple[str, bool]], where: str) -> list[Prepared]:
        """Takes each schema's JSON, and whether it is strict."""
        items = [f"[{schema}, {json.dumps(strict)}]" for schema, strict in schemas]
        return [Prepared(*result) for result in await self._each("prepare", items, where)]

    async def faults(self, grammars: list[str], where: str) -> list[str]:
        """Why each grammar cannot be enforced, or nothing."""
        return await self._each("faults", [*map(json.dumps, grammars)], where)

    async def constraint(self, kind_and_value: str) -> tuple[str, bool]:
        """See the job of this name."""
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
        """How the answer breaks the schema, in words that follow "the answer", or nothing."""
        encoded = schema.encode()
        try:
            return (await self.validator.run(encoded + answer.encode(), len(encoded))).decode()
        except JobFailed:
            return "could not be validated. Simplify its schema"

    async def _each(self, function: str, items: list[str], where: str) -> list[Any]:
        """The job's result for each item of JSON. Agents send the same ones again, so they are remembered."""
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

"""A request's schema, constraint and tools → the grammar that a decoder holds its answer to."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Chat, Constraint, Schema
from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.relaxing import plain_keys
from chiasm_gateway.structured.sandboxed import Prepared, SchemaSandbox
from chiasm_gateway.structured.schemas import OPTIONS, as_object, rewrite
from chiasm_gateway.structured.tool_formats import json_format
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat, Unenforceable

# Forcing would tokenize a schema's own words, and so make a control token of a typed one.
HEADER = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class ExpectedSchema:
    """A schema that what is finished is validated against."""

    schema: str
    where: str


@dataclass(frozen=True)
class CompiledSchemas:
    """A request's schemas, checked and ready for its grammar."""

    answer: str = ""  # a rule's body
    arguments: dict[str, Arguments] = field(default_factory=dict)  # by tool
    expected: dict[str | None, ExpectedSchema] = field(default_factory=dict)  # by tool, and None for the text
    constraint: str = ""  # a rule's body
    begins_blank: bool = False  # the constraint's text may begin with a space or a newline


def written(start: str, rules: Mapping[str, str]) -> str:
    return "\n".join([HEADER, f"start: {start}", *(f"{name}: {body}" for name, body in rules.items())])


def build_grammar(
    chat: Chat, tool_format: ToolFormat, schemas: CompiledSchemas, reasoning: Reasoning | None
) -> str:
    """Returns the request's Lark grammar, or "" if the answer is unconstrained.

    Reasoning is part of the grammar, so a decoder that replays an answer after a failover needs no more.
    """
    if not chat.has_grammar:
        return ""
    rules = reply_rules(chat, tool_format, schemas)
    if not reasoning or (reasoning.disabled and not allows_text(chat)):
        return written("reply", rules)
    opener = f"<[{reasoning.markers.opener}]>"
    rules |= reasoning_rules(chat, tool_format, f"<[{reasoning.markers.closer}]>")
    if reasoning.markers.reopens and allows_text(chat):
        rules["reply"] += f" | TEXT {opener} reasoning"
    return written("reasoning" if reasoning.begun else f"reply | GAP? {opener} reasoning", rules)


def allows_text(chat: Chat) -> bool:
    return not (chat.must_call or chat.schema or chat.constraint)


def reply_rules(chat: Chat, tool_format: ToolFormat, schemas: CompiledSchemas) -> dict[str, str]:
    """The rules for what follows any reasoning. A reply may begin with the space after "Assistant:"."""
    replies, rules = [], {"TEXT": "/(?s:.*)/"}
    if chat.schema and not chat.must_call:
        replies.append('" "? answer')
        rules["answer"] = schemas.answer
    if chat.constraint:
        # The detokenizer drops a new turn's first space, which must not be one that the constraint needs.
        space = "" if chat.continues else '" "' if schemas.begins_blank else '" "?'
        replies.append(f"{space} answer")
        rules["answer"] = schemas.constraint
    if chat.tools:
        calls = []
        for n, (name, arguments) in enumerate(schemas.arguments.items()):
            # One terminal where possible, so that the lexer can tell a call from a mention of its opener.
            head = f"HEAD_{n}" if len(tool_format.tokens) > 1 else f"head_{n}"
            rules |= {head: tool_format.head(name)} | arguments.rules
            calls.append(f"{head} {arguments.start}")
        more = f"({tool_format.between} call)*" if chat.parallel_calls else ""
        rules["calls"] = f"call {more} {tool_format.closer}"
        rules["call"] = f"({' | '.join(calls)}) {tool_format.tail}"
        if allows_text(chat):
            replies += ["TEXT", "preamble calls"]
            rules["preamble[lazy]" if tool_format.marker else "preamble"] = f"TEXT {tool_format.opener}"
        else:
            replies.append(f'" "? {tool_format.opener} calls')
    return rules | {"reply": " | ".join(replies)}


def reasoning_rules(chat: Chat, tool_format: ToolFormat, closer: str) -> dict[str, str]:
    """The rules for a reasoning block from after its opener, and for the reply that follows it."""
    rules = {"GAP": r"/\n{1,2}/", "thought": "TEXT"}
    endings = [f"{closer} GAP? reply", *(['""'] if allows_text(chat) else [])]
    tags = [f"<[{token}]>" for token in tool_format.tokens if chat.tools]
    if len(tags) == 1:  # Mistral's calls end the block
        endings.append(f"{tool_format.opener} calls")
    elif tags and allows_text(chat):  # the block may mention and draft calls freely
        rules["thought"] = f"TEXT (({' | '.join(tags)}) TEXT)*"
    elif tags:  # an unclosed block must hold a valid call, so a draft is constrained once it names a tool
        heads = " | ".join(f"HEAD_{n}" for n in range(len(chat.tools)))
        rules["MENTION"] = f"TEXT & ~(({heads}) TEXT)"
        rules["thought"] = f"TEXT ({tags[0]} (MENTION | call TEXT) | ({' | '.join(tags[1:])}) TEXT)*"
        endings.append(f"{tags[0]} call thought")
    return rules | {"reasoning": f"thought ({' | '.join(endings)})"}


class GrammarCompiler:
    def __init__(self, settings: Api, syntax: ToolFormat) -> None:
        self.limit = settings.max_schema_bytes
        self.syntax = syntax
        self.sandbox = SchemaSandbox(settings.cache_seconds)

    async def compile(self, chat: Chat) -> CompiledSchemas:
        if chat.constraint:
            return await self._constrained(chat, chat.constraint)
        given = [tool.parameters for tool in chat.tools] + ([chat.schema] if chat.schema else [])
        if not given:
            return CompiledSchemas()
        where = given[-1].where if len(given) == 1 else "tools"
        texts = await asyncio.to_thread(self._texts, given, len(chat.tools))
        strict = [tool.strict for tool in chat.tools] + ([chat.schema.strict] if chat.schema else [])
        prepared = await self.sandbox.prepare([*zip(texts, strict, strict=True)], where)

        answer = ""
        if chat.schema:
            if prepared[-1].fault:
                raise refusal(prepared[-1].fault, chat.schema)
            answer = await asyncio.to_thread(lambda: json_body(json.loads(prepared[-1].schema)))
        names = [*(tool.name for tool in chat.tools), None]
        expected = {
            names[n]: ExpectedSchema(texts[n], schema.where)
            for n, schema in enumerate(given)
            if prepared[n].schema
        }
        return CompiledSchemas(
            answer, await self._arguments(chat, prepared[: len(chat.tools)], where), expected
        )

    async def _arguments(self, chat: Chat, prepared: list[Prepared], where: str) -> dict[str, Arguments]:
        """By tool, in the model's own syntax. An agent brings many tools that it did not write, so one whose
        schema cannot be held is refused only if it must be."""
        tools, faults = chat.tools, [one.fault for one in prepared]
        for tool, fault in zip(tools, faults, strict=True):
            if fault and (chat.must_call or tool.strict):
                raise refusal(fault, tool.parameters)
        sound = {n: (one.schema, tools[n].strict) for n, one in enumerate(prepared) if not one.fault}
        held = await asyncio.to_thread(self._hold, sound, faults)
        if self.syntax.held_to is not json_format.held_to:  # in which they were tried already
            grammars = [written(part.start, part.rules) for part in held.values()]
            for n, fault in zip(held, await self.sandbox.faults(grammars, where), strict=True):
                faults[n] = fault
        for n, tool in enumerate(tools):
            if faults[n] and tool.strict:
                raise refusal(faults[n], tool.parameters)
            if faults[n]:
                schema = prepared[n].schema or json.dumps(tool.parameters.value | {"x-guidance": OPTIONS})
                held[n] = await asyncio.to_thread(self.syntax.guided_by, schema)
        return {tool.name: held[n] for n, tool in enumerate(tools)}

    async def _constrained(self, chat: Chat, constraint: Constraint) -> CompiledSchemas:
        kind, where = constraint.kind, constraint.where
        if chat.tools:
            raise RequestError(f'a {kind} cannot be combined with tools. Set tool_choice to "none".', where)
        data = await asyncio.to_thread(json.dumps, [kind, constraint.value])
        if len(data) > self.limit:
            raise RequestError(
                f"the {kind} has {len(data)} bytes, and the limit is {int(self.limit)} (--max-schema-bytes).",
                where,
                "invalid_grammar",
            )
        try:
            body, begins_blank = await self.sandbox.constraint(data)
        except JobRefused as error:
            raise RequestError(f"this {kind} cannot be enforced: {error}", where, "invalid_grammar") from None
        return CompiledSchemas(constraint=body, begins_blank=begins_blank)

    def _hold(self, schemas: dict[int, tuple[str, bool]], faults: list[str]) -> dict[int, Arguments]:
        """Takes each schema with its strictness. Why one is left out goes into `faults`."""
        held = {}
        for n, (schema, strict) in schemas.items():
            try:
                held[n] = self.syntax.held_to(schema)
            except Unenforceable as error:
                faults[n] = str(error)
                if not strict:
                    with suppress(Unenforceable):
                        held[n] = self.syntax.held_to(json.dumps(rewrite(json.loads(schema), plain_keys)))
        return held

    def _texts(self, given: list[Schema], tools: int) -> list[str]:
        size = 0
        for schema in given:
            if (size := size + len(json.dumps(schema.value))) > self.limit:
                raise RequestError(
                    f"the request's schemas have at least {size} bytes, and the limit is {int(self.limit)} "
                    "(--max-schema-bytes).",
                    schema.where,
                    "invalid_schema",
                )
        return [json.dumps(as_object(s.value) if n < tools else s.value) for n, s in enumerate(given)]


def refusal(fault: str, schema: Schema) -> RequestError:
    return RequestError(f"this schema cannot be enforced: {fault}", schema.where, "invalid_schema")

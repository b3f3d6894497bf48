"""Compiles a request's schema, constraint and tools into the Lark grammar that constrains decoding."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Chat, Constraint, Schema
from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.structured.flatten import Unenforceable
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.reasoning import Reasoning
from chiasm_gateway.structured.sandboxed import Prepared, SchemaSandbox
from chiasm_gateway.structured.schemas import as_object
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat

# Token forcing would tokenize a schema's literals, and so turn a typed special token into a real one.
HEADER = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class ExpectedSchema:
    """A schema that finished output is validated against, and the request field that gave it."""

    schema: str
    where: str


@dataclass(frozen=True)
class CompiledSchemas:
    """A request's schemas, checked and ready for its grammar."""

    answer: str = ""  # the body of the rule for the response format
    arguments: dict[str, Arguments] = field(default_factory=dict)  # by tool
    expected: dict[str | None, ExpectedSchema] = field(default_factory=dict)  # by tool, and None for the text
    constraint: str = ""  # the body of the rule for a choice, regex or grammar
    begins_blank: bool = False  # the constraint's text may begin with a space or a newline


def lark_grammar(start: str, rules: Mapping[str, str]) -> str:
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
        return lark_grammar("reply", rules)
    opener = f"<[{reasoning.markers.opener}]>"
    rules |= reasoning_rules(chat, tool_format, f"<[{reasoning.markers.closer}]>")
    if reasoning.markers.reopens and allows_text(chat):
        rules["reply"] += f" | TEXT {opener} reasoning"
    return lark_grammar("reasoning" if reasoning.begun else f"reply | GAP? {opener} reasoning", rules)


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
    def __init__(self, settings: Api, tool_format: ToolFormat) -> None:
        self.limit = settings.max_schema_bytes
        self.format = tool_format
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
            if prepared[-1].error:
                raise refusal(prepared[-1].error, chat.schema)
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
        """Builds each tool's grammar in the model's format.

        Agents bring many tools that they did not write, so a schema that cannot be enforced is refused only
        if its tool is strict, or if it is invalid and the request requires a call.
        """
        errors = {tool.name: one.error for tool, one in zip(chat.tools, prepared, strict=True)}
        built: dict[str, Arguments] = {}

        def build() -> None:
            for tool, one in zip(chat.tools, prepared, strict=True):
                if one.error and (chat.must_call or tool.strict):
                    raise refusal(one.error, tool.parameters)
                try:
                    built.update(
                        {} if one.error else {tool.name: self.format.enforce(one.schema, tool.strict)}
                    )
                except Unenforceable as error:
                    errors[tool.name] = str(error)

        await asyncio.to_thread(build)
        grammars = [lark_grammar(arguments.start, arguments.rules) for arguments in built.values()]
        errors.update(zip(built, await self.sandbox.errors(grammars, where), strict=True))
        for tool, one in zip(chat.tools, prepared, strict=True):
            if errors[tool.name] and tool.strict:
                raise refusal(errors[tool.name], tool.parameters)
            if errors[tool.name]:
                schema = one.schema or json.dumps(tool.parameters.value)
                built[tool.name] = await asyncio.to_thread(self.format.fallback, schema)
        return {tool.name: built[tool.name] for tool in chat.tools}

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

    def _texts(self, given: list[Schema], tools: int) -> list[str]:
        """Serialises the schemas, of which the first `tools` are parameters, within the size limit."""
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


def refusal(error: str, schema: Schema) -> RequestError:
    return RequestError(f"this schema cannot be enforced: {error}", schema.where, "invalid_schema")

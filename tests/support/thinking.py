"""A tiny model with Qwen's markers among its tokens, and chat templates that behave like Qwen's."""

from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.tiny_qwen import ADDED

PARTS = """
{%- macro text(m) %}{% if m.content is string %}{{ m.content }}{% else %}
{%- for p in m.content %}{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}{% endif %}
{%- endmacro %}"""
CHECKS = """
{%- if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('Late.') }}{% endif %}
{%- if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No query.') }}{% endif %}
{%- if reasoning_effort is defined %}
{%- if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Which effort?') }}{% endif %}
{{- 'Effort: ' ~ reasoning_effort ~ '. ' }}
{%- endif %}
{%- if persona is defined %}{{ 'You are ' + persona + '. ' }}{% endif %}"""
# Only the reasoning since the last user message is kept.
THOUGHT = """
{%- set thought = m.reasoning_content or '' %}
{%- if not thought and '</think>' in said %}
{%- set thought, said = said.split('<think>')[-1].split('</think>') | map('trim') %}
{%- endif %}
{%- if preserve_thinking or 'user' not in messages[loop.index:] | map(attribute='role') %}
{{- '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' }}
{%- endif %}"""
JSON_CALL = "{{ c.function | tojson }}"
XML_CALL = """
{{- '<function=' ~ c.function.name ~ '>\\n' }}
{%- for key, value in c.function.arguments | items %}
{{- '<parameter=' ~ key ~ '>\\n' ~ (value | tojson if AS_JSON else value) ~ '\\n</parameter>\\n' }}
{%- endfor %}</function>"""
OPEN = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
OPEN_IF_ASKED = "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"


def template(call, opening="", thinks=True):
    return (
        PARTS
        + CHECKS
        + "<s>{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        + "{% for m in messages %}{{ m.role }}: {% set said = text(m) %}{% if m.role == 'assistant' %}"
        + (THOUGHT if thinks else "")
        + "{{ said }}{% for c in m.tool_calls %}{{ '\\n<tool_call>\\n' }}"
        + call
        + "{{ '\\n</tool_call>' }}{% endfor %}"
        + "{% elif m.role == 'tool' %}<tool_response>{{ said }}</tool_response>"
        + "{% else %}{{ said }}{% endif %}<end_of_utterance>{% endfor %}"
        + f"{{% if add_generation_prompt %}}assistant: {opening}{{% endif %}}"
    )


PYTHONIC_CALL = XML_CALL.replace("AS_JSON", "value is iterable and value is not string")
TEMPLATES = {
    "xml": template(PYTHONIC_CALL, OPEN),
    "xml, off by default": template(XML_CALL.replace("AS_JSON", "value is not string"), OPEN_IF_ASKED),
    "xml, names only": template(PYTHONIC_CALL, OPEN).replace(
        "tools | tojson", "tools | map(attribute='function.description') | join"
    ),
    "json, may think": template(JSON_CALL),
    "json": template(JSON_CALL, thinks=False),
    "no tools": tiny.IDEFICS3_TEMPLATE,
}


def thinker(folder):
    tiny.idefics3(folder, text={"vocab_size": 320})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(folder)
    return folder


def xml_call(name, **values):
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"

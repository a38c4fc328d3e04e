"""Small chat templates, each of which treats tools as one family of models does."""

from tests.gateway.frontend.todays_families import TODAYS_FAMILIES

_TURNS = """\
{%- if tools %}<start>system
{{ tools | tojson }}<end>{% endif %}
{%- for m in messages %}<start>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<start>assistant
{% endif %}"""
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_SINGLE = "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
_HERMES = _TURNS.replace("CALL", f"<tool_call>\n{_JSON}\n</tool_call>")
_THINKING = """\
{%- if enable_thinking is false %}<think>

</think>

{% elif opens %}<think>
{% endif %}"""
_CHATML = """\
{%- for m in messages %}<start>{{ m.role }}
{{ m.content }}<end>{% endfor %}
{%- if add_generation_prompt %}<start>assistant
{% endif %}"""

FAMILIES = {
    "plain": {},
    "smollm2": {"template": _CHATML, "special": ["<start>"]},
    "hermes": {"template": _HERMES, "special": ["<start>"]},
    "qwen3": {
        "template": _HERMES + _THINKING,
        "special": ["<start>"],
        "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    },
    "smollm3": {  # It only instructs in calls, and writes a result as a user's message.
        "template": _TURNS.replace("CALL", "")
        .replace("m.role", "m.role | replace('tool', 'user')")
        .replace(
            "<end>{% endif %}", '<tool_call>\n{"name": NAME, "arguments": JSON}<end>{% endif %}'
        )
        + _THINKING,
        "special": ["<start>"],
        "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    },
    "llama3": {
        "template": _TURNS.replace("CALL", _SINGLE + _JSON.replace('"arguments"', '"parameters"')),
        "special": ["<start>", "<|python_tag|>"],
    },
    "mistral": {
        "template": _TURNS.replace("CALL", f"{_NINE}[TOOL_CALLS] [{_JSON}]"),
        "special": ["<start>", "[TOOL_CALLS]"],
    },
    "mistral-args": {
        "template": _TURNS.replace(
            "CALL", _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        ),
        "special": ["<start>", "[TOOL_CALLS]", "[ARGS]"],
    },
    "unknown": {
        "template": _TURNS.replace("CALL", "<ask {{ f.name }}>{{ f.arguments | tojson }}</ask>")
    },
} | TODAYS_FAMILIES

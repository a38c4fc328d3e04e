"""Small chat templates that write reasoning and calls as today's families of models do.

They are written apart from families.toml, so that the tests compare two spellings of each format.
"""

import re

_SKELETON = """\
{%- macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro python(v) %}{{ v | tojson if v is iterable and v is not string else v }}{% endmacro %}
{%- macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}\
{% for k, x in v | dictsort %}{{ k }}:{{ gemma(x) }}{{ "," if not loop.last }}{% endfor %}}\
{% elif v is iterable %}[{% for x in v %}{{ gemma(x) }}{{ "," if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}
{%- if reasoning_effort is defined and EFFORT %}Effort: {{ reasoning_effort }}{% endif %}
{%- if tools %}<start>system {{ tools | tojson }}<end>{% endif %}
{%- for m in messages %}<start>{{ m.role }}:
{%- if m.role != "assistant" %}{{ m.content }}{% else %}ASSISTANT{% endif %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<start>assistant:GENERATION{% endif %}"""
_THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SPACED = "{% if m.reasoning_content %}<think>⏎{{ m.reasoning_content }}⏎</think>⏎⏎{% endif %}"
_OPENS = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
_OPENS_IF_ASKED = "{% if thinking %}<think>{% else %}</think>{% endif %}"
_TEXT = "{{ m.content }}"
_JSON = "{{ f.arguments | tojson }}"


def _calls(call, between="", opening="", closing=""):
    return (
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{closing}{{% endif %}}"
    )


def _each(argument):
    return f"{{% for k, v in f.arguments.items() %}}{argument}{{% endfor %}}"


_XML = _calls(
    "<tool_call>⏎<function={{ f.name }}>⏎"
    + _each("<parameter={{ k }}>⏎{{ python(v) }}⏎</parameter>⏎")
    + "</function>⏎</tool_call>",
    "⏎",
)
_HARMONY = (
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
    + _calls(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON)
)
_MINISTRAL = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ '[THINK]' + b.thinking + '[/THINK]' if b.type == 'thinking' else b.text }}"
    "{% endfor %}{% endif %}" + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON)
)
_NAMED = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
_DSML = (
    '<¦DSML¦parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ bare(v) }}'
    "</¦DSML¦parameter>⏎"
)
_KIMI_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number "
    "else 'null' if v is none else 'object' if v is mapping else 'array' }}"
)

# Each family has its assistant's turn, the end of its generation prompt, and its special tokens.
_FAMILIES = {
    "qwen3.5": (_SPACED + _TEXT + _XML, _OPENS, "<think> </think> <tool_call> </tool_call>"),
    "qwen3-coder": (_TEXT + _XML, "", "<tool_call> </tool_call>"),
    "gpt-oss": (_HARMONY, "", "<|channel|> <|message|> <|end|> <|start|> <|constrain|>"),
    "deepseek-r1": (
        _SPACED
        + _TEXT
        + _calls(
            "<¦tool▁call▁begin¦>function<¦tool▁sep¦>{{ f.name }}⏎```json⏎"
            "{{ '' + f.arguments }}⏎```<¦tool▁call▁end¦>",
            "⏎",
            "<¦tool▁calls▁begin¦>",
            "<¦tool▁calls▁end¦>",
        ),
        "<think>⏎",
        "<¦tool▁calls▁begin¦> <¦tool▁calls▁end¦> <¦tool▁call▁begin¦> <¦tool▁sep¦>",
    ),
    "deepseek-v3.1": (
        _THINK
        + _TEXT
        + _calls(
            "<¦tool▁call▁begin¦>{{ f.name }}<¦tool▁sep¦>" + _JSON + "<¦tool▁call▁end¦>",
            "",
            "<¦tool▁calls▁begin¦>",
            "<¦tool▁calls▁end¦>",
        ),
        _OPENS_IF_ASKED,
        "<think> </think> <¦tool▁calls▁begin¦> <¦tool▁call▁begin¦> <¦tool▁sep¦>",
    ),
    "deepseek-v4": (
        _THINK
        + _TEXT
        + _calls(
            '<¦DSML¦invoke name="{{ f.name }}">⏎' + _each(_DSML) + "</¦DSML¦invoke>⏎",
            "",
            "⏎⏎<¦DSML¦tool_calls>⏎",
            "</¦DSML¦tool_calls>",
        ),
        _OPENS_IF_ASKED,
        "<think> </think> ¦DSML¦",
    ),
    "glm-4.6": (
        "⏎"
        + _THINK
        + _TEXT
        + _calls(
            "⏎<tool_call>{{ f.name }}⏎"
            + _each("<arg_key>{{ k }}</arg_key>⏎<arg_value>{{ bare(v) }}</arg_value>⏎")
            + "</tool_call>"
        ),
        "{% if enable_thinking is false %}⏎<think></think>{% endif %}",
        "",
    ),
    "glm-5": (
        _THINK
        + _TEXT
        + _calls(
            "<tool_call>{{ f.name }}"
            + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
            + "</tool_call>"
        ),
        _OPENS,
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "kimi-k2": (
        _THINK
        + _TEXT
        + _calls(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            + _JSON
            + "<|tool_call_end|>",
            "",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
        "",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|>",
    ),
    "kimi-k3": (
        "<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>"
        "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>"
        + _calls(
            '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
            + _each(
                '<|open|>argument key="{{ k }}" type="' + _KIMI_TYPE + '"<|sep|>'
                "{{ bare(v) }}<|close|>argument<|sep|>"
            )
            + "<|close|>call<|sep|>",
            "",
            "<|open|>tools<|sep|>",
            "<|close|>tools<|sep|>",
        )
        + "<|close|>message<|sep|>",
        "<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>",
        "<|open|> <|close|> <|sep|>",
    ),
    "gemma4": (
        "{% if m.reasoning_content %}<|channel>thought⏎{{ m.reasoning_content }}⏎<channel|>"
        "{% endif %}"
        + _TEXT
        + _calls("<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>"),
        "{% if not enable_thinking %}<|channel>thought⏎<channel|>{% endif %}",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    ),
    "llama4": (
        _TEXT
        + _calls(
            _NAMED.replace('"arguments"', '"parameters"'), "", "<|python_start|><|python_end|>"
        ),
        "",
        "<|python_start|> <|python_end|>",
    ),
    "llama4-pythonic": (
        _TEXT
        + _calls(
            "{{ f.name }}("
            + _each("{{ k }}={{ '%r' | format(v) }}{{ ', ' if not loop.last }}")
            + ")",
            ", ",
            "[",
            "]",
        ),
        "",
        "",
    ),
    "nemotron": (
        _SPACED + _TEXT + _calls(_NAMED, ", ", "<TOOLCALL>[", "]</TOOLCALL>"),
        "<think>⏎",
        "",
    ),
    "ministral": (_MINISTRAL, "", "[THINK] [/THINK] [TOOL_CALLS] [ARGS]"),
}
_TAKE_AN_EFFORT = ("gpt-oss", "glm-5", "deepseek-v4")


def _family(name, turn, generation, special):
    skeleton = _SKELETON
    if name not in _TAKE_AN_EFFORT:
        skeleton = re.sub(r".*EFFORT.*\n", "", skeleton)
    if "gemma(" not in turn:
        skeleton = re.sub(r"\{%- macro gemma.*\n", "", skeleton)
    source = skeleton.replace("ASSISTANT", turn).replace("GENERATION", generation)
    # Jinja would drop a line end that follows a block, and DeepSeek's bar is the full-width one.
    source = source.replace("EFFORT", "true").replace("⏎", '{{ "\\n" }}').replace("¦", "\uff5c")
    return {"template": source, "special": ["<start>", *special.replace("¦", "\uff5c").split()]}


TODAYS_FAMILIES = {name: _family(name, *parts) for name, parts in _FAMILIES.items()}

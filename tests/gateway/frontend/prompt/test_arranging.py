"""Every message reaches the prompt, whatever the template keeps."""

import pytest

from sdcp.frontend.dialects.openai.conversation import ConversationFields
from sdcp.frontend.errors import ApiError
from sdcp.frontend.prompt.tokenizing import chat_tokens
from sdcp.frontend.prompt.vocabulary import Vocabulary

TEXT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.arguments | tojson }}){% endfor %}"
NO_TEXT_BESIDE_CALLS = "{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS
ALTERNATES = """\
{%- for m in messages if m.role in ("user", "assistant") and not m.tool_calls %}
{%- if (m.role == "user") != (loop.index0 is even) %}{{ raise_exception("must alternate") }}
{%- endif %}{% endfor %}"""


def template(condition="true", body=TEXT + CALLS):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        f"{{% for m in messages %}}{{% if {condition} %}}"
        f"[{{{{ m.role }}}}]{body}{{% endif %}}{{% endfor %}}"
    )


FIRST_SYSTEM = template("m.role != 'system' or loop.first")
NO_SYSTEM = template("m.role != 'system' or raise_exception('no system role')")
SYSTEM_IF_A_USER_IS_LAST = template("m.role != 'system' or messages[-1].role == 'user'")


def message(text):
    """`assistant:A:1:2` has the text A and two calls."""
    role, content, *calls = text.split(":")
    calls = [{"id": n, "function": {"name": "f", "arguments": {"n": int(n)}}} for n in calls]
    return {"role": role, "content": content, "tool_calls": calls}


@pytest.fixture
def render(tokenizer_folder):
    def render(source, conversation, **fields):
        vocabulary = Vocabulary(tokenizer_folder("plain"), source)
        chat = ConversationFields(messages=list(map(message, conversation.split())), **fields)
        return b"".join(
            map(vocabulary.bytes_of, chat_tokens(chat.conversation(), vocabulary, 4096))
        ).decode()

    return render


@pytest.mark.parametrize(
    ("source", "conversation", "expected"),
    [
        (FIRST_SYSTEM, "system:A developer:B user:C", "[system]A\n\nB[user]C"),
        (FIRST_SYSTEM, "user:A system:A user:C", "[system]A[user]A[user]C"),
        (
            FIRST_SYSTEM,
            "user:A system:B assistant:C system:D",
            "[system]B[user]A[assistant]C[user]D",
        ),
        (ALTERNATES + template(), "user:A user:B", "[user]A\n\nB"),
        (ALTERNATES + template(), "user:A assistant:B assistant:C", "[user]A[assistant]B\n\nC"),
        (ALTERNATES + FIRST_SYSTEM, "user:A system:B user:C", "[system]B[user]A\n\nC"),
        (
            ALTERNATES + template(),
            "system:A system:B user:C user:D",
            "[system]A[system]B[user]C\n\nD",
        ),
        (NO_SYSTEM, "system:A user:B", "[user]A\n\nB"),
        (
            SYSTEM_IF_A_USER_IS_LAST,
            "system:A user:B assistant::1:2 tool:C tool:D",
            '[user]A\n\nB[assistant]({"n": 1})({"n": 2})[tool]C[tool]D',
        ),
        (
            template(body=NO_TEXT_BESIDE_CALLS),
            "user:A assistant:B:1 tool:C",
            '[user]A[assistant]B[assistant]({"n": 1})[tool]C',
        ),
        (
            ALTERNATES + template(body=NO_TEXT_BESIDE_CALLS),
            "user:A assistant:B:1 tool:C assistant:D user:E",
            '[user]A[assistant]({"n": 1})[tool]C[assistant]B\n\nD[user]E',
        ),
        (
            template(body=TEXT + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
            "user:A assistant::1:2 tool:B tool:C",
            '[user]A[assistant]({"n": 1})[tool]B[assistant]({"n": 2})[tool]C',
        ),
    ],
    ids=lambda value: "" if "[" in value else value,
)
def test_what_a_template_would_drop_or_refuse_is_rearranged(render, source, conversation, expected):
    assert render(source, conversation) == expected


@pytest.mark.parametrize(
    ("source", "conversation", "expected"),
    [
        (template(), "system:A user:B user:C system:D", "[system]A[user]B[user]C[system]D"),
        (SYSTEM_IF_A_USER_IS_LAST, "system:A user:B", "[system]A[user]B"),
        (FIRST_SYSTEM, "user:A system: user:B", "[user]A[user]B"),
    ],
    ids=["keeps all", "keeps this one", "drops only an empty one"],
)
def test_what_a_template_keeps_stays_as_it_was_sent(render, source, conversation, expected):
    assert render(source, conversation) == expected


def test_a_conversation_that_cannot_be_kept_is_refused(render):
    with pytest.raises(ApiError, match="leave out a message of role assistant"):
        render(template("m.role != 'assistant'"), "user:A assistant:B user:C")
    with pytest.raises(ApiError, match="must alternate"):
        render(ALTERNATES + template(), "assistant:A user:B")


def test_the_message_to_continue_stays_last(render):
    prompt = render(FIRST_SYSTEM, "user:A system:B assistant:C", continue_final_message=True)
    assert prompt == "[system]B[user]A[assistant]C"
    with pytest.raises(ApiError, match="template"):
        render(FIRST_SYSTEM, "user:A system:B", continue_final_message=True)


def test_a_template_that_demands_reasoning_gets_an_empty_one(render):
    demands = "{{ m.reasoning_content + '|' if m.role == 'assistant' }}" + TEXT
    assert render(template(body=demands), "user:A assistant:B") == "[user]A[assistant]|B"

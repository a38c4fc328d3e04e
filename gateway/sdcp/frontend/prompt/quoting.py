"""The text that a tool call may copy from its conversation, spelt as the call would spell it.

Prompt lookup drafts what an answer copies. But in a JSON string each line end and quote becomes an
escape, so a file that a tool has read and the model writes back matches only within its lines.
Drafters have no tokenizer, so the front end gives them the escaped text as tokens.
"""

import json

from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.conversation import Conversation

_MAX_CHARACTERS = 16 << 10  # The tokens are stored with the session, so this bounds their cost.


def quotable(
    chat: Conversation, reply: ReplyFormat, vocabulary: Vocabulary, most: int
) -> list[int] | None:
    """Return up to `most` tokens of the latest results and user messages, or None without tools."""
    if not (calls := reply.format.calls):
        return None
    if calls.arguments and (calls.arguments.after or calls.arguments.quote):
        return []  # Such a format writes strings as they are.
    texts, room = [], _MAX_CHARACTERS
    for turn in reversed(chat.turns):
        if room > 0 and turn.role in ("tool", "user") and "\n" in (turn.content or "").strip():
            texts.append(json.dumps((turn.content or "")[:room], ensure_ascii=False))
            room -= len(texts[-1])
    tokens = vocabulary.encode(" ".join(reversed(texts)), add_special_tokens=False)
    # A drafted token must have an embedding, which a token that was only added may lack.
    return [token for token in tokens[-most:] if token < vocabulary.size]

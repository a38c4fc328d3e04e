"""The tokenizer and its chat template."""

import pytest
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from sdcp.frontend.answer.detokenizer import Detokenizer
from sdcp.frontend.prompt.tokenizing import tokenize
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.conversation import Conversation, Turn

PIECES = ["<s>", "▁a", "a", "▁", "<0xC3>", "<0xA9>"]


@pytest.fixture
def vocabulary(tmp_path):
    """As Llama 2 has it: the tokenizer adds a start token, and so does the template."""
    pieces = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(pieces, [("▁", "a")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{{ messages[0].content }}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=template
    ).save_pretrained(tmp_path)
    return Vocabulary(tmp_path)


def test_a_prompt_has_exactly_one_start_token(vocabulary):
    for prompt in (Conversation([Turn("user", "a")]), ["a"]):
        assert tokenize(prompt, vocabulary, context=10)[0] == [[0, 2]]


def test_the_bytes_of_sentencepiece_tokens(vocabulary):
    assert b"".join(map(vocabulary.bytes_of, [0, 1, 4, 5])).decode() == "<s> aé"


def test_a_continuation_keeps_its_first_space_and_a_reply_does_not(vocabulary):
    for token_bytes, expected in (
        (vocabulary.token_bytes(), " a aé"),
        (vocabulary.token_bytes(starts_a_text=True), "a aé"),
    ):
        assert "".join(map(Detokenizer(token_bytes, ()).push, [0, 1, 1, 4, 5])) == expected

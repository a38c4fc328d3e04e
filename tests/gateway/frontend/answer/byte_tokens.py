"""A tokenizer with a token for each byte, and a few longer ones."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = [*ALPHABET, "DE", "DEF", "HI"]
TOKENIZER = Tokenizer(
    models.BPE({p: i for i, p in enumerate(PIECES)}, [("D", "E"), ("DE", "F"), ("H", "I")])
)
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()


def token_bytes(token, first):
    return bytes(map(BYTE_OF.get, TOKENIZER.id_to_token(token) or ""))


def ids(text):
    return TOKENIZER.encode(text).ids

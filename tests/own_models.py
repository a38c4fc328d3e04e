"""Tiny checkpoints as users make them: saved again, adapted, or with a tokenizer of their own."""

import json

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests import tiny_models

ADDED = ["<tool>", "</tool>"]
INST_TEMPLATE = (
    "<s>{% for message in messages %}{% if message.role == 'assistant' %}{{ message.content }}</s>"
    "{% else %}[INST]{{ message.content }}[/INST]{% endif %}{% endfor %}"
)


def saved_again(original, folder, embedded=2):
    """With two special tokens added, of which the first `embedded` get an embedding."""
    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(original)
    tokenizer.add_tokens(ADDED, special_tokens=True)
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(original)
    model.resize_token_embeddings(tiny_models.VOCAB + embedded, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


def train(model, tokens, steps, rate):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    batch = torch.tensor([tokens])
    for _ in range(steps):
        optimiser.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimiser.step()
    return model.eval()


def lora(base, folder, rows=None, **settings):
    """Saves an adapter that was trained for a few steps, and returns PEFT's model."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | settings)
    tuned = train(get_peft_model(model, config), list(range(40, 70)), steps=3, rate=1e-2)
    tuned.save_pretrained(folder, save_embedding_layers=bool(rows))
    return tuned


def with_ids_reversed(original, folder):
    """The same model for any text, though no ordinary token has the same id."""
    model = AutoModelForCausalLM.from_pretrained(original)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[:256] = table.weight.data[:256].flip(0)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast.from_pretrained(original).save_pretrained(folder)
    saved = json.loads((file := folder / "tokenizer.json").read_bytes())
    vocab = saved["model"]["vocab"]
    vocab |= {piece: 255 - token for piece, token in vocab.items() if token < 256}
    file.write_text(json.dumps(saved))
    return folder


def byte_level(merges):
    """GPT-2's kind of tokenizer, with ChatML."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny_models.SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=tiny_models.CHAT_TEMPLATE
    )


def sentencepiece(merges, letters):
    """Llama 2's kind, which spells any other letter in bytes, with Mistral's kind of template."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", *letters]
    ids = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", len(ids))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=INST_TEMPLATE
    )


def reciter(folder, tokenizer, tokens):
    """A model that has learnt these tokens by heart."""
    tiny_models.build(folder, padded_vocab=len(tokenizer), ends=True)
    train(AutoModelForCausalLM.from_pretrained(folder), tokens, 60, 1e-2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

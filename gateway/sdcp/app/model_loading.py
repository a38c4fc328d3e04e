"""Reads what a front end needs of a model: its tokenizer, chat template and sampling defaults."""

import logging
from typing import NamedTuple

from sdcp.cluster.admin.catalogue import check_tokenizer
from sdcp.cluster.models.digests import named_drafters, named_model, with_configuration
from sdcp.cluster.models.download import fetch, using
from sdcp.cluster.settings.config import ApiModel, ModelOptions
from sdcp.errors import UserError
from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.model_formats.description import ModelFormat
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.stored.catalogue import Version
from sdcp_models.checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class _Text(NamedTuple):
    """A text that an operator may have supplied, and where it is from, for error messages."""

    text: str | None
    origin: str


def model_of_settings(settings: ApiModel) -> ServedModel:
    checkpoint = fetch(settings.model, weights=False)
    vocabulary, defaults = read_texts(checkpoint, settings)
    target = _tracker(checkpoint, named_model(settings, checkpoint), settings.max_model_len)
    drafters = named_drafters(settings.model, settings.draft_digests)
    return ServedModel(settings.served_name, vocabulary, target, defaults, drafters=drafters)


def model_of_catalogue(name: str, version: Version) -> ServedModel:
    checkpoint = fetch(version.source, weights=False)
    check_tokenizer(checkpoint, version)
    with using(checkpoint.name):
        defaults = _defaults(checkpoint, version.generation_config)
        texts = (
            _Text(own, "the catalogue's text")
            for own in (version.chat_template, version.model_format)
        )
        vocabulary = _vocabulary(checkpoint, *texts)
    wanted = with_configuration(version.identity or version.model, checkpoint)
    target = _tracker(checkpoint, wanted, version.max_model_len)
    drafters = named_drafters(version.source)
    return ServedModel(name, vocabulary, target, defaults, version, version.created, drafters)


def read_texts(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Vocabulary, Defaults]:
    with using(checkpoint.name):
        defaults = _defaults(checkpoint, options.generation_config == "auto")
        template = _Text(options.read_chat_template(), str(options.chat_template))
        description = _Text(options.read_model_format(), str(options.model_format))
        return _vocabulary(checkpoint, template, description), defaults


def _tracker(checkpoint: Checkpoint, wanted: Wanted, limit: int | None) -> TargetTracker:
    tokenizer, vocabulary = checkpoint.tokenizer_digest(), checkpoint.vocabulary_digest()
    return TargetTracker(bytes.fromhex(tokenizer), wanted, bytes.fromhex(vocabulary), limit)


def _defaults(checkpoint: Checkpoint, is_used: bool) -> Defaults:
    stored = checkpoint.generation_config()  # Read it even if unused, for the stop tokens.
    try:
        defaults = Defaults.of(stored if is_used else {}, checkpoint.vocab())
    except ValueError as error:
        advice = "Mend it, or pass --generation-config off."
        raise UserError(f"In {checkpoint.generation_file()}, {error} {advice}") from error
    if defaults != Defaults():
        log.info("from %s: %s", checkpoint.generation_file().name, defaults)
    return defaults


def _vocabulary(checkpoint: Checkpoint, template: _Text, description: _Text) -> Vocabulary:
    refusal = f"Cannot use {description.origin} as the model's format."
    try:
        form = None if description.text is None else ModelFormat.parse(description.text)
    except ValueError as error:
        raise UserError(f"{refusal} {error}.") from error
    vocabulary = Vocabulary(checkpoint.folder, template.text, checkpoint.vocab(), form)
    chat = vocabulary.chat_template
    if template.text is not None and (fault := chat.fault() if chat else "It is empty."):
        raise UserError(f"Cannot use {template.origin} as a chat template. {fault}")
    if form and (fault := chat.proved.refusal if chat else "The model has no chat template."):
        raise UserError(f"{refusal} {fault}")
    if chat and chat.proved.fault:
        log.warning("%s refuses tools. %s See --model-format.", checkpoint.name, chat.proved.fault)
    return vocabulary

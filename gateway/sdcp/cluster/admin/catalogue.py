"""Reads and changes a running cluster's catalogue of models, through its routers."""

import time
from collections.abc import Callable
from contextlib import suppress

from sdcp.cluster.models.download import fetch, using
from sdcp.cluster.settings.config import Api, ModelOptions
from sdcp.errors import UserError
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.limits import MAX_MESSAGE_BYTES
from sdcp.protocol.wire.messages import Status
from sdcp.protocol.wire.problems import Conflict, Problem
from sdcp.rpc.peers import Routers
from sdcp_models.checkpoints.checkpoint import Checkpoint

_ATTEMPTS = 5


def version_at(verifier: Status, source: str, options: ModelOptions) -> Version:
    """Make a catalogue entry from a verifier's digests, which depend on how it runs the model."""
    if not (verifier.model and verifier.tokenizer):
        raise UserError(f"{verifier.instance} does not tell which weights it has.")
    return Version(
        model=verifier.model,
        identity=verifier.identity,
        tokenizer=verifier.tokenizer,
        vocabulary=verifier.vocabulary,
        source=source,
        created=int(time.time()),
        max_model_len=options.max_model_len,
        chat_template=options.read_chat_template(),
        model_format=options.read_model_format(),
        generation_config=options.generation_config == "auto",
    )


def check_tokenizer(checkpoint: Checkpoint, version: Version) -> None:
    with using(checkpoint.name):
        is_same_file = checkpoint.tokenizer_digest() == version.tokenizer.hex()
        if not is_same_file and bytes.fromhex(checkpoint.vocabulary_digest()) != version.vocabulary:
            raise UserError(f"{checkpoint.name} has another tokenizer than those weights.")


async def change_catalogue(routers: Routers, change: Callable[[Catalogue], Catalogue]) -> Catalogue:
    for _ in range(_ATTEMPTS):
        if (new := change(old := await routers.catalogue())) == old:
            return old
        new = new.model_copy(update={"revision": old.revision + 1})
        if len(codec.encode(new)) > MAX_MESSAGE_BYTES:
            raise UserError("The catalogue would pass 1 MiB. Use fewer or shorter chat templates.")
        with suppress(Conflict):
            await routers.replace_catalogue(new)
            return new
    raise UserError("Others keep changing the catalogue. Try again.")


async def find_tokenizer(routers: Routers, api: Api, tokenizer: bytes) -> Checkpoint:
    """Find the files of the tokenizer with this digest, in the catalogue or the settings."""
    with suppress(Problem):  # The routers may be down.
        for version in (await routers.catalogue()).versions_with(tokenizer):
            with suppress(UserError):  # The folder may have been changed or deleted.
                check_tokenizer(checkpoint := fetch(version.source, False), version)
                return checkpoint
    models = [model.model for model in api.all_models()]
    for model in models:
        if (checkpoint := fetch(model, weights=False)).tokenizer_digest() == tokenizer.hex():
            return checkpoint
    raise UserError(f"The session has another tokenizer than {', '.join(models)}.")

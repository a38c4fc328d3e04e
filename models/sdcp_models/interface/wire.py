"""A batch of requests or replies as the tensors of one Triton call.

There are two encodings. Batches for a forward pass travel as arrays, which are quick to read.
Everything else travels as JSON, which is easy to write by hand and can carry any request. A reply
has the encoding of its request.
"""

from collections.abc import Sequence

from sdcp_models.interface import as_arrays, as_json
from sdcp_models.interface.messages import Refusal, Reply, Request
from sdcp_models.interface.tensors import Tensors


def encode_requests(requests: Sequence[Request]) -> Tensors:
    if as_arrays.can_carry(requests):
        return as_arrays.encode(requests)
    return as_json.encode_requests(requests)


def decode_requests(tensors: Tensors) -> list[Request | Refusal]:
    """Decode a batch, with a refusal for each bad request. Raise BadBatch if none can be read."""
    if as_arrays.matches(tensors):
        return as_arrays.decode_requests(tensors)
    return as_json.decode_requests(tensors)


def encode_replies(replies: Sequence[Reply], request: Tensors) -> Tensors:
    if as_arrays.matches(request):
        return as_arrays.encode(replies)
    return as_json.encode_replies(replies)


def decode_replies(tensors: Tensors, requests: Sequence[Request]) -> list[Reply]:
    if as_arrays.matches(tensors):
        return as_arrays.decode_replies(tensors)
    return as_json.decode_replies(tensors, requests)

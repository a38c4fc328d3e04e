"""A GGUF file's `general.sampling.*`, as llama.cpp gives them: as text."""

import pytest

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.request.sampling import SamplingParams
from sdcp_models.backends.llamacpp.describe import sampling_config

USUAL = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"


def defaults_of(**header):
    return Defaults.of(sampling_config(lambda key: header.get(key.rpartition(".")[2], "")))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({}, {}),
        (
            {"temp": "0.600000", "top_k": "20", "top_p": "0.950000", "min_p": "0.050000"},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
        ),
        ({"temp": "-1.000000", "top_k": "-5"}, {"temperature": 0, "top_k": 0}),
        ({"penalty_last_n": "64", "mirostat": "0", "mirostat_tau": "5.000000"}, {}),
        ({"sequence": USUAL, "temp": "0.5", "top_p": "0.9"}, {"temperature": 0.5, "top_p": 0.9}),
        (
            {"sequence": "temp;top-p", "temp": "0.5", "top_p": "0.9"},
            {"temperature": 0.5, "top_p": 0.9},
        ),
        (
            {"sequence": "top_p;top_k", "top_k": "20", "top_p": "1", "temp": "0.5"},
            {"top_k": 20, "top_p": 1},
        ),
    ],
)
def test_they_become_the_models_defaults(header, expected):
    assert defaults_of(**header).sampling == expected


@pytest.mark.parametrize(
    "header",
    [
        {"mirostat": "2"},
        {"xtc_probability": "0.500000"},
        {"sequence": "top_p;top_k", "top_k": "20", "top_p": "0.9"},
        {"sequence": "top_k;infill"},
    ],
)
def test_one_that_we_cannot_apply_is_named(header):
    with pytest.raises(ValueError, match=f"general.sampling.{next(iter(header))}"):
        defaults_of(**header)


@pytest.mark.parametrize(
    ("last_n", "expected"),
    [("", (1.1, 64)), ("8", (1.1, 8)), ("-1", (1.1, None)), ("0", (None, None))],
)
def test_the_penalty_covers_the_last_tokens_as_in_llama_cpp(last_n, expected):
    defaults = defaults_of(penalty_repeat="1.100000", penalty_last_n=last_n)
    processors = defaults.fill(SamplingParams.parse(b'{"min_p": 0.1}')).processors(None)
    assert (processors.repetition_penalty, processors.repetition_window) == expected

"""Float32 products by oneDNN, and features in bf16."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cpc_speech.api import load_corpus, open_source
from cpc_speech.model.layers import products
from cpc_speech.model.layers.convolution import convolve
from cpc_speech.model.layers.winograd import ReluConv
from tests.helpers import read, write_corpus


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "LEAST_MULTIPLICATIONS", 0)


def output_and_gradients(function, inputs, dtype):
    leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
    output = function(*leaves)
    output.sin().sum().backward()
    return [x.float() for x in (output.detach(), *(leaf.grad for leaf in leaves))]


def plain_relu_conv(x, weight, bias):
    return convolve(x.relu(), weight, bias, 2, 1)


@pytest.mark.parametrize(
    ("fast", "plain", "weight"),
    [(products.linear, torch.nn.functional.linear, (40, 33)), (ReluConv.apply, plain_relu_conv, (40, 4, 33))],
)
def test_products_by_onednn_equal_those_in_float64(onednn, fast, plain, weight):
    inputs = torch.randn(3, 33, 20).mT, torch.randn(weight) / 10, torch.randn(40)
    with torch.profiler.profile() as profile:
        found = output_and_gradients(fast, inputs, torch.float32)
    assert "aten::mkldnn_linear" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(
        found, output_and_gradients(plain, inputs, torch.float64), atol=1e-4, rtol=1e-4
    )


def test_extract_is_float32_unless_precision_says_otherwise(cpc, refused):
    write_corpus(speakers=1, each=1, seconds=1.23)
    words = ["checkpoint=distilled", "corpus=corpus"]
    for precision in ("auto", "fp32", "bf16"):
        cpc("extract", *words, f"precision={precision}", f"out={precision}")
    auto, exact, rounded = (np.load(Path(out, "s0u0.npy")) for out in ("auto", "fp32", "bf16"))
    assert np.array_equal(auto, exact) and rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - exact, axis=1).max() < 0.1  # of frames whose norm is 1
    assert "another" in refused("extract", *words, "precision=bf16", "out=fp32")
    assert "for training" in refused("extract", *words, "precision=fp16", "out=half")


def test_what_is_done_with_bf16_features_is_not_done_in_bf16(three_parts):
    write_corpus(speakers=1, each=1)
    corpus = load_corpus("corpus")
    source = open_source(three_parts, precision="bf16")
    [(_, product)] = source.map(lambda *_: torch.eye(2) @ torch.eye(2), corpus.table, corpus.bad_files)
    assert product.dtype == torch.float32


def test_scores_take_the_precision_that_is_set(cpc, three_parts):
    for precision in ("bf16", "fp32"):
        cpc(
            "abx",
            f"checkpoint={three_parts}",
            f"precision={precision}",
            "abx.max_group=2",
            "abx.max_x_speakers=1",
        )
    rounded, exact = read(1, "abx"), read(2, "abx")
    assert rounded["model"]["precision"] == "bf16" and "precision" not in exact["model"]
    assert rounded["errors"]["model"] == pytest.approx(exact["errors"]["model"], abs=0.01)

"""The CPU's fast forms of an activation and of attention equal torch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from elip.backbones import activations, attention


@pytest.mark.parametrize("name", activations.KERNELS)
@given(st.lists(st.floats(-(2.0**60), 2.0**60, width=32) | st.floats(-6, 6, width=32), max_size=20))
def test_an_activation_in_place_equals_the_plain_one(monkeypatch, name, values):
    monkeypatch.setattr(activations, "VALUES_PER_PIECE", 7)
    kernel, x = activations.KERNELS[name], torch.tensor([values, values[::-1]])
    assert_close(kernel.in_place(x.clone()), kernel.function(x.double()).float())


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_pieces_equals_the_fused_kernel(monkeypatch, is_causal):
    monkeypatch.setattr(attention, "LOGITS_PER_PIECE", 200)
    parts = torch.randn(3, 5, 2, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    visible = torch.ones(7, 7, dtype=torch.bool).tril() if is_causal else None
    expected = F.scaled_dot_product_attention(*parts, is_causal=is_causal, scale=1.0)
    assert_close(attention.attend(*parts, visible), expected)

"""transformers' own flash attention code, around a kernel of plain torch."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import modeling_flash_attention_utils as flash

import fdecode as fd
from tests.support.families import assert_close, build, family


def attend(q, k, v, causal=False, softmax_scale=None):
    mask = torch.ones(q.shape[-3], k.shape[-3], dtype=torch.bool).tril(k.shape[-3] - q.shape[-3]) if causal else None
    return sdpa(*(each.transpose(-3, -2) for each in (q, k, v)), mask, scale=softmax_scale).transpose(-3, -2)


def attend_by_row(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None):
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    rows = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([attend(*row, causal, softmax_scale) for row in rows])


@pytest.fixture
def bart(monkeypatch):
    def kernels(*_, **__):
        functions = attend, attend_by_row, None, flash._pad_input, flash._unpad_input
        options = flash._lazy_define_process_function(attend_by_row)
        return functions, (options, dict) if hasattr(flash, "_process_with_kvcache_kwargs_fn") else options

    monkeypatch.setattr(flash, "lazy_import_flash_attention", kernels)
    tiny = build("bart")
    tiny.module.config._attn_implementation_internal = "flash_attention_2"
    return tiny.model


@pytest.mark.parametrize("count", [1, 3, 4, 5])
def test_as_many_tokens_as_the_source_has_columns_see_all_of_their_source(bart, count):
    def results(model):
        start = fd.init(model, [[3, 4, 5, 6], [7, 8]], max_new_tokens=9, eos_token_id=[])
        first = fd.append(start, torch.full((2, count - 1), 9))
        later = fd.append(fd.forward(model, start), torch.full((2, count), 9))
        return torch.cat(
            [fd.forward(model, first).logits, fd.forward(model, later).logits, fd.token_logprobs(model, later)], 1
        )

    assert_close(results(bart), results(family("bart").model))

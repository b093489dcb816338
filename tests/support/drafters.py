"""Drafters that know the answer, or that note what they are given."""

import torch

from tests.support.toys import oracle_drafter


def branching(done, wrong):
    """Its last branch is that of `oracle_drafter`. The others leave it at once, after a token, or end early."""
    oracle = oracle_drafter(done, wrong)

    def drafter(request, memo):
        right = oracle(request, memo)[0]
        other, depth = (right + 2) % done.vocab_size, torch.arange(right.shape[1], device=right.device)
        return torch.stack([other, right.where(depth < 1, other), right.where(depth < 2, -1), right], dim=1), memo

    return drafter


class Reader:
    """Its memo has all the hidden states that it has been given."""

    def __init__(self, drafter, layers):
        self.drafter, self.layers = drafter, layers

    def __call__(self, request, memo):
        live = ~request.state.finished
        assert request.positions[live, -1].tolist() == (request.state.length[live] - 2).tolist()
        return self.drafter(request, None)[0], (*(memo or ()), (request.positions, torch.cat(request.hidden_states, 2)))

    @torch.no_grad()
    def check(self, module, done, least=4):
        positions, hidden = (torch.cat(each, dim=1).cpu() for each in zip(*done.memo, strict=True))
        for row, (ids, mask) in enumerate(zip(done.state.ids.cpu(), done.state.mask.cpu(), strict=True)):
            given = positions[row][positions[row] >= 0]
            assert given.tolist() == list(range(len(given))) and len(given) >= least
            layers = module(ids[mask][None], output_hidden_states=True, use_cache=False).hidden_states
            expected = torch.cat([layers[layer][0, given] for layer in self.layers], 1)
            torch.testing.assert_close(hidden[row][positions[row] >= 0], expected, atol=1e-3, rtol=1e-3)

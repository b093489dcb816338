"""Models small enough to check by eye, and two written without transformers."""

import torch
from torch import nn

import fdecode as fd


def markov(logits, **options):
    """The next token's logits are the row of the last token."""
    table = torch.as_tensor(logits)
    return fd.Model(lambda ids, positions, mask, cache: (table[ids], ()), vocab_size=len(table), **options)


def counter(vocab_size=10, **options):
    """After token t it says t + 1, and after the last, 0."""
    return markov(5 * torch.eye(vocab_size).roll(1, dims=1), **options)


def flat(vocab_size=8, **options):
    return markov(torch.zeros(vocab_size, vocab_size), **options)


def scripted(rows, vocab_size, stride=1, **options):
    """A step that appends the next `stride` tokens of each row, and the state to start from."""
    model = fd.Model(lambda *_: None, vocab_size=vocab_size)
    script = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    columns = iter(script.split(stride, dim=1))
    state = fd.init(model, [[0]] * len(rows), max_new_tokens=[len(row) for row in rows], **options)
    return lambda state: fd.append(state, next(columns)), state


def streamed(tokenizer, rows, stride=1, **options):
    """The pieces of text that `stream` gives for each scripted row."""
    steps = fd.stream(*scripted(rows, len(tokenizer), stride, **options), tokenizer)
    return list(zip(*(pieces for _, pieces in steps), strict=True))


class Recurrent(nn.Module):
    """Maps ids to logits, and knows nothing of masks or caches."""

    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        return 5 * self.head(self.gru(self.embed(ids))[0])


class Transformer(nn.Module):
    """Has the signature of a `Model`'s `fn`, and its own cache: a list of (keys, values), `[batch, length, width]`."""

    def __init__(self, vocab_size, width=16, positions=128):
        super().__init__()
        self.embed, self.place = nn.Embedding(vocab_size, width), nn.Embedding(positions, width)
        self.layers = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(2))
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids, positions, mask, cache):
        hidden, new_cache = self.embed(ids) + self.place(positions), []
        columns = torch.arange(mask.shape[1], device=ids.device)
        visible = (columns <= columns[-ids.shape[1] :, None]) & mask[:, None]
        for index, layer in enumerate(self.layers):
            queries, keys, values = layer(hidden).chunk(3, dim=-1)
            if cache is not None:
                keys, values = torch.cat([cache[index][0], keys], 1), torch.cat([cache[index][1], values], 1)
            new_cache.append((keys, values))
            hidden = hidden + 3 * nn.functional.scaled_dot_product_attention(queries, keys, values, visible)
        return self.head(hidden), new_cache


def oracle_drafter(done, wrong):
    """Drafts the completions of the state `done`, but for the places that `wrong` lists for each row."""
    script = done.new_ids.clone()
    for row, places in enumerate(wrong):
        places = [place for place in places if place < script.shape[1]]
        script[row, places] = (script[row, places] + 1) % done.vocab_size

    def drafter(request, memo):
        columns = request.state.new_length[:, None] + torch.arange(request.count, device=script.device)
        return script.gather(1, columns.clamp(max=script.shape[1] - 1)), memo

    return drafter

"""Turn rendered text into a model's inputs, with the media of the messages that it came from."""

import re
from collections.abc import Sequence

import torch
from jaxtyping import Shaped
from torch import Tensor

from fdecode.chat.messages import Json, Message, has_media
from fdecode.chat.template import Template
from fdecode.core.base.errors import summary
from fdecode.core.base.shapes import stack_padded
from fdecode.core.public import DecodeError
from fdecode.core.state.media import BY_TOKEN
from fdecode.text.tokenizer import LEAD

_AS_RENDERED = "{{ messages[0].rendered }}"  # lets a processor load the media, and expand their placeholders


def encode(template: Template, texts: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Json:
    """For whole conversations. The rows are padded on the left."""
    tokenizer = template.tokenizer
    if template.owner is not tokenizer and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        texts = [tokenizer.bos_token + text.removeprefix(tokenizer.bos_token) for text in texts]  # as it would add it
    return _encoded(template, texts, conversations)


def encode_after(template: Template, before: str, text: str, messages: Sequence[Message]) -> Json:
    """One row's inputs for a text in its middle. A control token `before` it may bear on its first token."""
    before = before if before in template.controls.names.values() else LEAD
    lead = template.tokenizer.encode(before, add_special_tokens=False)
    inputs = _encoded(template, [before + text], [messages])
    if inputs["input_ids"][0, : len(lead)].tolist() != lead:
        return _encoded(template, [text], [messages])
    return inputs | {name: each[:, len(lead) :] for name, each in _by_token(inputs).items()}


def _by_token(inputs: Json) -> dict[str, Shaped[Tensor, "batch width ..."]]:
    names = re.compile(rf"input_ids|attention_mask|\w*token_type_ids|{BY_TOKEN.pattern}")
    return {name: each for name, each in inputs.items() if names.fullmatch(name)}


def _encoded(template: Template, texts: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Json:
    media = [[part for each in messages if has_media(each) for part in each["content"]] for messages in conversations]
    if template.owner is not template.tokenizer:
        return _processed(template, texts, media)
    if any(media):
        raise DecodeError("A message has an image or other media. Give `fd.Chat` the model's processor.")
    rows = [torch.tensor([_ids(template, text)], dtype=torch.long) for text in texts]
    ids = stack_padded(rows, left=True, filler=template.tokenizer.pad_token_id or 0)
    return {"input_ids": ids, "attention_mask": stack_padded(list(map(torch.ones_like, rows)), left=True)}


def _ids(template: Template, text: str) -> list[int]:
    options = {"sanitize_control_tokens": True} if template.controls.marked.search(text) else {}
    return template.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def _processed(template: Template, texts: Sequence[str], media: list[list[Json]]) -> Json:
    """Not every processor heeds the marks around a user's control tokens, so it gets an eos in place of each."""
    tokenizer, eos = template.tokenizer, template.tokenizer.eos_token
    rows = zip(media, texts, strict=True)
    chats = [
        [{"role": "user", "content": own, "rendered": template.controls.marked.sub(lambda _: eos, text)}]
        for own, text in rows
    ]
    options = {"add_special_tokens": False, "padding": len(chats) > 1, "padding_side": "left"}
    whole = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": options}
    whole |= {"sanitize_control_tokens": False} if getattr(tokenizer, "sanitize_control_tokens", False) else {}
    try:
        inputs = dict(template.owner.apply_chat_template(chats, chat_template=_AS_RENDERED, **whole))
    except (ValueError, TypeError, OSError) as error:
        raise DecodeError(f"The processor cannot take the media of this conversation: {summary(error)}") from error
    if not any(map(template.controls.marked.search, texts)):
        return inputs
    mended = [_with_users_text(template, text, _by_token(inputs), row) for row, text in enumerate(texts)]
    return inputs | {name: stack_padded([own[name][None] for own in mended], left=True) for name in mended[0]}


def _with_users_text(
    template: Template, text: str, inputs: dict[str, Shaped[Tensor, "batch width ..."]], row: int
) -> dict[str, Shaped[Tensor, "_ ..."]]:
    """The row's real tokens, with the text that each eos stood for."""
    own = {name: each[row][inputs["attention_mask"][row].bool()] for name, each in inputs.items()}
    eos, lead = template.tokenizer.eos_token, len(_ids(template, LEAD))
    meant = iter(re.findall(f"{template.controls.marked.pattern}|{re.escape(eos)}", text))
    tokens = []
    for token in own["input_ids"].tolist():
        piece = next(meant, eos) if token == template.tokenizer.eos_token_id else eos
        tokens.append([token] if piece == eos else _ids(template, LEAD + piece)[lead:])
    counts = torch.tensor(list(map(len, tokens)))
    ids = torch.tensor([token for each in tokens for token in each])
    return {name: each.repeat_interleave(counts, dim=0) for name, each in own.items()} | {"input_ids": ids}

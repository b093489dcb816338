"""Turn rendered text into a model's inputs, with the media of the messages that it came from."""

from collections.abc import Sequence

import torch

from fdecode.chat.messages import Json, Message, has_media
from fdecode.chat.template import Template
from fdecode.core.base.errors import summary
from fdecode.core.public import DecodeError
from fdecode.text.tokenizer import LEAD

_AS_RENDERED = "{{ messages[0].rendered }}"  # lets a processor load the media, and expand their placeholders


def encode(template: Template, texts: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Json:
    """For whole conversations. A processor's rows are padded on the left."""
    tokenizer = template.tokenizer
    if template.owner is not tokenizer and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        texts = [tokenizer.bos_token + text.removeprefix(tokenizer.bos_token) for text in texts]  # as it would add it
    return _encoded(template, texts, conversations)


def encode_after(template: Template, before: str, text: str, messages: Sequence[Message]) -> Json:
    """One row's inputs for a text that follows another, `before`, whose last token bears on its first."""
    before = before if before in template.controls.values() else LEAD
    lead = template.tokenizer.encode(before, add_special_tokens=False)
    inputs = _encoded(template, [before + text], [messages])
    if torch.as_tensor(inputs["input_ids"][0])[: len(lead)].tolist() != lead:
        inputs, lead = _encoded(template, [text], [messages]), []
    del inputs["attention_mask"]
    by_token = {
        name: torch.as_tensor(each) for name, each in inputs.items() if name.endswith(("input_ids", "type_ids"))
    }
    return inputs | {name: each[:, len(lead) :] for name, each in by_token.items()}


def _encoded(template: Template, texts: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Json:
    from fdecode.hf.chat import text_marks

    has_marks = any(mark in text for mark in text_marks() or () for text in texts)
    options: Json = {"add_special_tokens": False} | ({"sanitize_control_tokens": True} if has_marks else {})
    media = [[part for each in messages if has_media(each) for part in each["content"]] for messages in conversations]
    if template.owner is template.tokenizer:
        if any(media):
            raise DecodeError("A message has an image or other media. Give `fd.Chat` the model's processor.")
        ids = template.owner(list(texts), **options, verbose=False)["input_ids"]
        return _padded(ids, template.tokenizer.pad_token_id or 0)
    chats = [[{"role": "user", "content": own, "rendered": text}] for own, text in zip(media, texts, strict=True)]
    options |= {"padding": len(chats) > 1, "padding_side": "left"}
    whole = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": options}
    whole |= {"sanitize_control_tokens": False} if text_marks() else {}  # the text is marked already
    try:
        return dict(template.owner.apply_chat_template(chats, chat_template=_AS_RENDERED, **whole))
    except (ValueError, TypeError, OSError) as error:
        raise DecodeError(f"The processor cannot take the media of this conversation: {summary(error)}") from error


def _padded(rows: list[list[int]], pad: int) -> Json:
    width = max(map(len, rows))
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], dtype=torch.long)
    mask = torch.arange(width) >= width - torch.tensor(list(map(len, rows)))[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}

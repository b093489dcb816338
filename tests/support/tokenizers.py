"""A small tokenizer of each sort, since each has faults of text that the others hide."""

import functools
import string

import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SPECIAL = ["<pad>", "</s>", "<unk>", "<s>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
ORDINARY = ["<t>", "[tool]"]  # added, but not special
SORTS = ["byte level", "byte fallback", "t5", "wordpiece"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ '<|user|>' if message.role != 'assistant' else '<|assistant|>' }}"
    "{{ '' + message.content }}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_TEXTS = ["The sky is blue . yes , no ! it ' s 123 4567 00", "日本語の 文章 🎉🎉 é café", "one two three"] * 3
_LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation]


def _trained(model, pre_tokenizer, decoder, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator(_TEXTS, trainer)
    return tokenizer


def _byte_level():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    return _trained(models.BPE(), pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel(), trainer)


def _byte_fallback():
    words = ["▁The", "▁sky", "▁is", "▁blue", "▁yes", "▁no", "▁.", "▁one", "▁two", "123", "▁▁"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS, *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _t5():
    words = ["▁" + word for word in dict.fromkeys(" ".join(_TEXTS).split())]
    pieces = [(piece, -1.0) for piece in [*SPECIAL, *words]] + [(piece, -9.0) for piece in ["▁", *_LETTERS, "é"]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def _wordpiece():
    pieces = [*SPECIAL, *_LETTERS, *("##" + letter for letter in _LETTERS), "The", "sky", "is", "blue"]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


@functools.cache
def tokenizer_of(sort):
    """Tests must not change it. Those that are not BPE are set to clean up spaces, as the real ones are."""
    backend = dict(zip(SORTS, (_byte_level, _byte_fallback, _t5, _wordpiece), strict=True))[sort]()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ORDINARY)
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    cleans = sort in ("t5", "wordpiece")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, clean_up_tokenization_spaces=cleans, **names
    )

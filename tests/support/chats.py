"""A tokenizer of bytes for any chat template, and a round trip through `fd.Chat` that the template itself judges."""

import contextlib
import importlib.util
import re
from functools import partial
from pathlib import Path

import jsonschema
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fdecode as fd

EOS = "<|eos|>"
_CONTROL = r"<\|[^<>\s'+]+>|<[a-z_]+\|>|<｜[^<>\s'\"+]+｜>|\[/?[A-Z_]{4,}\]|｜DSML｜"  # noqa: RUF001
_TAG = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls)>"
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "hours": {"type": "array", "items": {"type": ["number", "string", "null", "boolean"]}},
    "metric": {"type": "boolean"},
    "place": {"type": "object", "properties": {"name": {"type": "string"}}},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
ARGUMENTS = {"city": 'St. John\'s, "NL"\n\\é}', "code": "007", "days": 3, "hours": [1.5, "a", None, True]}
ARGUMENTS |= {"metric": False, "place": {"name": "x, y"}, "unit": "C"}


def tool(name, properties, required=()):
    described = {key: own | {"description": "A value."} for key, own in properties.items()}
    parameters = {"type": "object", "properties": described, "required": [*required]}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


TOOLS = [tool("weather", PROPERTIES, ["city"]), tool("weather_now", {})]


def tokenizer_for(template, tags="added"):
    """Markers such as `<think>` are "added" tokens, "special" ones, or "text". It has one merge, of `ea`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate([*alphabet, "ea"])}, [("e", "a")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([EOS, "<|bos|>", *sorted(set(re.findall(_CONTROL, template)))])
    names = sorted(set(re.findall(_TAG, template)))
    {"added": backend.add_tokens, "special": backend.add_special_tokens, "text": len}[tags](names)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=EOS, bos_token="<|bos|>"
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, number=1):
    return {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": arguments}}


def indifferent(tokenizer):
    size = len(tokenizer)
    return fd.Model(lambda ids, *_: (torch.zeros(*ids.shape, size), ()), vocab_size=size)


def spelled(tokenizer, text):
    """Not as the tokenizer would: without its merge."""
    merged, parts = tokenizer.convert_tokens_to_ids("ea"), tokenizer.convert_tokens_to_ids(["e", "a"])
    return [each for token in tokenizer.encode(text) for each in (parts if token == merged else [token])]


def decoded(tokenizer, state, row=0):
    return tokenizer.decode(state.ids[row][state.mask[row]])


def allows(process, state, tokens):
    """Whether each token could be chosen in its turn."""
    for token in tokens:
        if process(torch.zeros(1, state.vocab_size), state)[0, token].isneginf():
            return False
        state = fd.append(state, [token])
    return True


def _common(first, second):
    return first[
        : next((at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), len(second))
    ]


def round_trip(template, tags="added"):
    """Raises `DecodeError` if the chat refuses the template, and `AssertionError` if it is wrong about it."""
    tokenizer = tokenizer_for(template, tags)
    chat, model = fd.Chat(tokenizer, tools=TOOLS), indifferent(tokenizer)
    controls = tokenizer.get_added_vocab()

    def render(*messages, prompt=False):
        return tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=prompt, tokenize=False)

    def play(turn, later):
        """The state in which the model has written this turn, and the whole text with the later messages."""
        asked, whole = render(question, prompt=True), render(question, turn, *later, prompt=True)
        alone = tokenizer.encode(render(question, turn))
        prompt = _common(tokenizer.encode(asked), alone)
        if later[0]["role"] == "tool":
            alone = _common(alone, tokenizer.encode(whole))
        tokens = spelled(tokenizer, tokenizer.decode(alone[len(prompt) :]).rstrip())
        start = fd.init(model, prompt, max_new_tokens=9999, eos_token_id=[])
        return tokens, fd.with_budget(fd.append(start, [tokens]), 0), whole

    def check_insertion(state, later, whole, last):
        after = chat.insert(state, [later], max_new_tokens=9)
        text, count = decoded(tokenizer, after), int(state.new_length)
        assert text.partition(last)[2] == whole.partition(last)[2] != "", (text, whole)
        assert after.new_ids[0, :count].equal(state.new_ids[0])
        assert after.generated_mask[0].tolist() == [at < count for at in range(int(after.new_length))]
        assert chat.replies(after) == [said("assistant", "")], chat.replies(after)
        return [token for token in after.new_ids[0, count:].tolist() if token in controls.values()]

    question = said("user", "Is it warm?")
    for calls in ([call("weather", ARGUMENTS)], [call("weather_now", {}), call("weather", {"city": "Last"}, 2)]):
        turn = said("assistant", "", reasoning_content="Let me ask.", tool_calls=calls)
        results = [said("tool", "Warm", name=each["function"]["name"], tool_call_id=each["id"]) for each in calls]
        try:
            tokens, state, whole = play(turn, results)
        except Exception:
            assert len(calls) > 1  # it has room for one call
            continue
        if len(calls) > 1 and "Last" not in whole:
            continue
        (reply,) = chat.replies(state)
        assert [each["function"] for each in reply.get("tool_calls", ())] == [each["function"] for each in calls], reply
        thought = "Let me ask." if "Let me ask." in whole else None
        assert (reply["content"], reply.get("reasoning_content")) == ("", thought), reply
        last = "Last" if len(calls) > 1 else "x, y"
        own = check_insertion(state, results, whole, last)
        if not hasattr(tokenizer, "sanitize_control_tokens"):  # an older transformers refuses them
            continue
        hostile = [each | {"content": "".join(controls)} for each in results]
        inserted = chat.insert(state, [hostile]).new_ids[0, len(tokens) :].tolist()
        assert [token for token in inserted if token in controls.values()] == own

    tokens, state, whole = play(said("assistant", "It is.", reasoning_content="I know."), [said("user", "Why?")])
    (reply,) = chat.replies(state)
    thought = {"reasoning_content": "I know."} if "I know." in decoded(tokenizer, state) else {}
    assert reply == said("assistant", "It is.", **thought), reply
    if whole.partition("It is.")[2].startswith(decoded(tokenizer, state).partition("It is.")[2]):
        check_insertion(state, [said("user", "Why?")], whole, "It is.")


BOUNDED = {
    "name": {"type": "string", "maxLength": 2},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "size": {"type": "integer", "minimum": 0},
    "kind": {"enum": ["a b", "c"]},
    "on": {"type": "boolean", "nullable": True},
    "at": {"$ref": "#/$defs/place"},
}
PLACE = {"type": "object", "properties": {"xs": {"type": "array", "items": {"enum": [1, "y"]}}}, "required": ["xs"]}


def grammar_trip(template, tags="added"):
    """The grammar allows what the template renders, and a model that says anything says only valid calls."""
    tokenizer = tokenizer_for(template, tags)
    chat, model, question = fd.Chat(tokenizer, tools=TOOLS), indifferent(tokenizer), said("user", "Is it warm?")
    prompt = tokenizer.apply_chat_template([question], TOOLS, add_generation_prompt=True, tokenize=False)
    arguments = {"city": "St. John,\n<NL> é", "days": 3, "metric": False, "unit": "C"}
    for turn in (said("assistant", "", tool_calls=[call("weather", arguments)]), said("assistant", "It is <b>.")):
        for thought in ({"reasoning_content": "A < b."}, {}):
            text = tokenizer.apply_chat_template([question, turn | thought], TOOLS, tokenize=False)
            if text.startswith(prompt):
                tokens = _up_to_its_eos(tokenizer, text.removeprefix(prompt).rstrip())
                start = fd.init(model, tokenizer.encode(prompt), max_new_tokens=999, eos_token_id=tokens[-1])
                assert allows(chat.grammar(), start, tokens), text.removeprefix(prompt)

    bounded = tool("set", BOUNDED, ["code", "at"])
    bounded["function"]["parameters"]["$defs"] = {"place": PLACE | {"additionalProperties": False}}
    bounded["function"]["parameters"]["properties"]["at"] |= {"type": "object"}
    chat = fd.Chat(tokenizer, tools=[bounded, TOOLS[1]])
    ends = tokenizer.encode("</think><mind|><channel|><|end|><|eom|><|end_message|>[/THINK]")
    process = fd.chain(chat.grammar(tool_choice="required", max_digits=3), _hasty(tokenizer, ends))
    state = fd.init(
        model, **chat.inputs([[question]] * 6), max_new_tokens=2000, seed=0, eos_token_id=tokenizer.eos_token_id
    )
    state = fd.run(partial(fd.sample_step, model, process=process), state)
    assert (state.finish_reason == fd.Finish.EOS).all(), fd.texts(state, tokenizer)
    for reply in chat.replies(state):
        assert reply["content"] == "" and reply["tool_calls"], reply
        for each in (made["function"] for made in reply["tool_calls"]):
            own = {name: value for name, value in each["arguments"].items() if (name, value) != ("on", None)}
            schema = bounded["function"]["parameters"] if each["name"] == "set" else {"maxProperties": 0}
            jsonschema.validate(own, schema)


def _up_to_its_eos(tokenizer, text):
    """Some templates leave the eos to the next message, or have one that is no token here."""
    tokens = tokenizer.encode(text.removesuffix("</assistant>"))
    has_eos = tokens[-1] in tokenizer.added_tokens_decoder and not text.endswith(("</tool_call>", "</assistant>"))
    return tokens if has_eos else [*tokens, tokenizer.eos_token_id]


def _hasty(tokenizer, ends):
    """It ends its thought and its turn as soon as it may."""
    closing = tokenizer.encode("</think>")

    def process(logits, state):
        logits[:, [tokenizer.eos_token_id, *(each for each in ends if each in tokenizer.added_tokens_decoder)]] += 9
        for row, tokens in enumerate(fd.completions(state)):
            if len(closing) > 1 and logits[row].isfinite().sum() > 150 and "</think>" not in tokenizer.decode(tokens):
                written = max(count for count in range(len(closing)) if not count or tokens[-count:] == closing[:count])
                logits[row, closing[written]] += 20
        return logits

    return process


def scripted(tokenizer, first, after_a_result):
    """A model that says one of these after its last `<|bot|>`, and then prefers the eos."""
    bot, result = tokenizer.convert_tokens_to_ids(["<|bot|>", "<tool_response>"])

    def fn(ids, positions, mask, cache):
        logits = torch.zeros(*ids.shape, len(tokenizer))
        logits[..., tokenizer.eos_token_id] = 1
        for own, row in zip(logits, ids.tolist(), strict=True):
            script = tokenizer.encode(after_a_result if result in row else first)
            if bot in row and (written := row[::-1].index(bot)) < len(script):
                own[-1, script[written]] = 9
        return logits, None

    return fd.Model(fn, vocab_size=len(tokenizer), special_tokens=fd.SpecialTokens(eos=tokenizer.eos_token_id))


def published():
    """The templates that TRL ships, if it is installed."""
    trl = importlib.util.find_spec("trl")
    return {path.stem: path for path in sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))} if trl else {}


def outcome_of(template):
    """A template that is not "right" is "refused", or has "no tools" if it renders no call with its result."""
    try:
        round_trip(template)
    except fd.DecodeError:
        tokenizer = tokenizer_for(template)
        for arguments in ({"city": "Rome"}, '{"city": "Rome"}'):
            turns = [said("user", "a"), said("assistant", "", tool_calls=[call("weather", arguments)])]
            with contextlib.suppress(Exception):
                text = tokenizer.apply_chat_template([*turns, said("tool", "Warm", name="weather")], tokenize=False)
                if all(word in text for word in ("weather", "Rome", "Warm")):
                    return "refused"
        return "no tools"
    return "right"

"""Train a small EAGLE-3 head on a model's own answers, and draft with it. It takes about four minutes on two cores."""

from functools import partial

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel, PreTrainedTokenizerBase

import fdecode as fd

NAME, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-head"
ASKS = ["Explain {} in simple words.", "Write a short story about {}.", "Give me some facts about {}."]
ASKS += ["Why do people care about {}?", "Write a Python function about {}.", "Make up and solve a sum about {}."]
TOPICS = (
    "the moon, bees, rain, bread, chess, lava, sleep, trains, salt, whales, maps, glass, music, money, light, Paris"
)
TOPICS += ", lists, strings, sorting, football, cats, history, plants, the sea, cars, school, health, art, time, fire"


def new_head(target: LlamaConfig, words: int = 4096) -> fd.hf.Eagle3:
    """It reads the last hidden state, which is the one that `map_tokens` gives, and knows only the commonest tokens."""
    sizes = {"hidden_size": target.hidden_size, "intermediate_size": target.hidden_size, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "vocab_size": target.vocab_size, "draft_vocab_size": words}
    return fd.hf.Eagle3(LlamaConfig(**sizes, eagle_aux_hidden_state_layer_ids=[target.num_hidden_layers]))


def questions(model: fd.Model, tokenizer: PreTrainedTokenizerBase, topics: str, seed: int) -> fd.State:
    chats = [[{"role": "user", "content": ask.format(topic)}] for ask in ASKS for topic in topics.split(", ")]
    return fd.init(model, **fd.Chat(tokenizer).inputs(chats), max_new_tokens=96, seed=seed)


def train(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rounds: int = 4) -> fd.hf.Eagle3:
    model = fd.optimize(fd.wrap(module))
    step = partial(fd.sample_step, model, process=fd.temperature(0.8))
    starts = (questions(model, tokenizer, TOPICS, seed) for seed in range(rounds))
    state = fd.concat_rows(fd.without_cache(fd.run(step, start)) for start in starts)
    hidden = fd.map_tokens(lambda tokens: tokens.hidden, state, model)  # from which each new token was chosen

    torch.manual_seed(0)
    head, embeddings = new_head(module.config), module.get_input_embeddings().weight.detach()
    common = state.new_ids[state.new_mask].bincount(minlength=len(embeddings)).topk(len(head.d2t)).indices
    outputs = module.get_output_embeddings().weight.detach()[common]
    head.d2t, head.lm_head.weight = common - torch.arange(len(common)), torch.nn.Parameter(outputs, False)
    batches = [rows for _ in range(4) for rows in torch.randperm(state.batch_size).split(4)]
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches), pct_start=0.05)
    for rows in batches:
        # From a hidden state and the token that was chosen from it, predict what the model makes of that token.
        own = head(head.fc(hidden[rows, :-1]), embeddings[state.new_ids[rows, :-1]])
        mask = state.new_mask[rows, 1:]
        cross_entropy(head.logits(own[mask]), (hidden[rows, 1:][mask] @ outputs.T).softmax(-1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return head


def acceptance(model: fd.Model, tokenizer: PreTrainedTokenizerBase, head: fd.Drafter) -> float:
    start = fd.assisted_init(questions(model, tokenizer, "tea, bridges", 0), head, draft_tokens=1, adaptive=False)
    done = fd.run(partial(fd.assisted_step, model), start)
    return float(done.accepted.sum() / done.drafted.sum())


if __name__ == "__main__":
    module, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
    train(module, tokenizer).bfloat16().save_pretrained(FOLDER)  # which `fdecode generate --draft` takes too
    share = acceptance(fd.optimize(fd.wrap(module)), tokenizer, fd.draft_head(FOLDER))
    print(f"On other topics, {share:.0%} of its first guesses are right.")

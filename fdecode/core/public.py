"""All that `fd` exports from `core`. Processors, steps and loops import from here and from `fdecode.extend` alone."""

from fdecode.core.base.errors import DecodeError
from fdecode.core.base.rowwise import rowwise
from fdecode.core.base.shapes import resize_mask, resize_token_type_ids
from fdecode.core.forward.choices import score
from fdecode.core.forward.each import forward_each
from fdecode.core.forward.forward import forward, forward_all
from fdecode.core.forward.scoring import map_tokens, prompt_logprobs, token_logprobs
from fdecode.core.forward.slices import TokenSlice
from fdecode.core.forward.synced import synced
from fdecode.core.inputs.init import init
from fdecode.core.model.combine import combine
from fdecode.core.model.model import Model
from fdecode.core.model.signature import Signature
from fdecode.core.model.special_tokens import SpecialTokens
from fdecode.core.ops.append import append
from fdecode.core.ops.choose import greedy, sample
from fdecode.core.ops.donors import with_cache
from fdecode.core.ops.fields import with_budget, with_extras, with_logits, with_stop, without_cache
from fdecode.core.ops.insert import insert
from fdecode.core.ops.join import concat_rows
from fdecode.core.ops.kept import keep_cache
from fdecode.core.ops.noise import noise, reseed
from fdecode.core.ops.read import completions, last_tokens
from fdecode.core.ops.rewind import rewind
from fdecode.core.ops.rows import select_rows
from fdecode.core.ops.turns import next_turn
from fdecode.core.state.state import Finish, State, Stop

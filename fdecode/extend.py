"""What authors of searches and processors need beyond `fd.*`. fdecode's own use nothing else."""

from fdecode.core.base.convert import TensorLike, as_integers
from fdecode.core.base.counts import count_calls
from fdecode.core.base.errors import check_count, check_result
from fdecode.core.base.locks import fork_safe_lock
from fdecode.core.base.pytrees import mark_dynamic, state_dataclass, static
from fdecode.core.base.rowwise import is_rowwise
from fdecode.core.base.tracing import host_array, on_host, require_values
from fdecode.core.forward.ahead import forward_ahead
from fdecode.core.forward.checksum import weights_checksum
from fdecode.core.forward.drafts import Checked, forward_drafts
from fdecode.core.inputs.init_like import init_like
from fdecode.core.kernels.sampling import threshold_by_kernel
from fdecode.core.model.model import check_model
from fdecode.core.ops.choose import add_gumbel_noise, sample_at
from fdecode.core.ops.completion import completion_from, completion_of, with_completion
from fdecode.core.ops.fields import tokens_only, with_last_hidden_states, with_record
from fdecode.core.ops.insert import last_insertion_end
from fdecode.core.ops.kept import CacheKeeper
from fdecode.core.ops.read import encoder_tokens, eos_mask
from fdecode.core.ops.rewind import cached_length, rewind_limit, trim
from fdecode.core.ops.rows import select_among
from fdecode.core.ops.settings import Range, RowSetting, Setting
from fdecode.core.state.host import to_device, to_host
from fdecode.core.state.state import check_state

__all__ = [  # noqa: RUF022
    # A search's own state
    "state_dataclass", "static", "mark_dynamic",
    # Arguments and settings
    "TensorLike", "Setting", "Range", "RowSetting", "as_integers", "check_count", "check_model", "check_state",
    "check_result", "is_rowwise",
    # Reading a state
    "eos_mask", "encoder_tokens", "cached_length", "rewind_limit", "completion_of", "last_insertion_end",
    "add_gumbel_noise",
    # Deriving a state
    "with_completion", "completion_from", "with_record", "tokens_only", "trim", "init_like",
    "select_among", "with_last_hidden_states",
    # Checking drafts
    "forward_drafts", "Checked",
    # Whether values can be read, and what has run
    "on_host", "host_array", "require_values", "to_host", "to_device", "count_calls",
    # Speed on a GPU
    "forward_ahead", "sample_at", "threshold_by_kernel",
    # Keeping caches for others
    "weights_checksum", "CacheKeeper", "fork_safe_lock",
]  # fmt: skip

"""`fdecode explain`."""

import pytest

from tests.cli.support import save_model, status_of


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ([], ["LlamaForCausalLM, optimized", "calls           packed", "fast step       yes"]),
        (["--quantize", 8], ["quantized", "8-bit weights"]),
        (["--no-compile"], ["fast step       no", "why "]),
    ],
)
def test_it_prints_how_the_other_commands_would_run_the_model(tmp_path, capsys, flags, lines):
    assert status_of("explain", "--model", save_model(tmp_path, guidance_scale=2.0), *flags) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines)

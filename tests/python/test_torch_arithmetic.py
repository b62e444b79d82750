"""Workers whose PyTorch rounds differently describe their builds differently, so the job reports them."""

import multiprocessing

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from kilter.torch._arithmetic import arithmetic_digest  # noqa: E402
from kilter.torch._loop import Plan  # noqa: E402


def describe_build(uses_onednn):
    arithmetic_digest.cache_clear()
    torch.backends.mkldnn.enabled = uses_onednn
    state = torch.get_rng_state()
    plan = Plan.__new__(Plan)
    plan.model = torch.nn.Identity()
    return plan.describe_build(), torch.equal(state, torch.get_rng_state())


def test_other_kernels_under_one_instruction_set_make_another_build():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        usual, again, other = pool.map(describe_build, [True, True, False])
    assert usual == again != other
    assert usual[1], "no random number was drawn"

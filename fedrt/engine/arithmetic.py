"""torch's global switches that decide a result's bits, and the operators that ignore them."""

import contextlib
import operator
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.deterministic

NONDETERMINISTIC: set[str] = set()
"""The operators without a deterministic form that this process's present run has called."""
_ALERT = re.compile(
    r"(.+) (?:does not have a deterministic implementation|defaults to a non-deterministic)"
    r"|.*because it uses (CuBLAS)"
)
_FILTER = ("always", _ALERT, UserWarning, None, 0)
_BACKENDS: Any = torch.backends
# Since 2.9, torch has a tree of precisions beside its older flags. Parents come first.
_NODES = [_BACKENDS] if hasattr(_BACKENDS, "fp32_precision") else []
_BRANCHES = "cudnn cuda.matmul cudnn.conv cudnn.rnn mkldnn mkldnn.matmul mkldnn.conv mkldnn.rnn"
_NODES += operator.attrgetter(*_BRANCHES.split())(_BACKENDS) if _NODES else ()
_FLAGS = {
    (_BACKENDS.cudnn, "enabled"): True,
    (_BACKENDS.cudnn, "deterministic"): True,
    (_BACKENDS.cudnn, "benchmark"): False,
    (_BACKENDS.cuda.matmul, "allow_bf16_reduced_precision_reduction"): True,
    # It would fill every new tensor, which is a third of a small step's work.
    (torch.utils.deterministic, "fill_uninitialized_memory"): False,
}
# Their backward passes are deterministic only if every other such operator is an error.
_FUSED_ATTENTION = ("flash", "mem_efficient", "cudnn")
_wanted: tuple[bool, bool] | None = None
"""Inside `pinned`: whether the run is on a GPU, and whether it allows TF32."""


@contextlib.contextmanager
def pinned(device: torch.device, tf32: bool) -> Iterator[None]:
    """Puts the caller's switches back afterwards."""
    global _wanted
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as undo:
        undo.callback(_set_precision, *_take_precision())
        undo.callback(_set_determinism, torch.get_deterministic_debug_mode())
        for owner, name in _FLAGS:
            undo.callback(setattr, owner, name, getattr(owner, name))
        for kind in _FUSED_ATTENTION:
            undo.callback(_fuse_attention, kind, getattr(_BACKENDS.cuda, f"{kind}_sdp_enabled")())
        undo.enter_context(_noting_alerts())
        _wanted = device.type == "cuda", tf32 and device.type == "cuda"
        try:
            reassert()
            yield
        finally:
            _wanted = None


def reassert() -> None:
    """Inside `pinned`, after users' code has run. A model's constructor may set any of these."""
    if _wanted is None:
        return
    on_gpu, tf32 = _wanted
    for kind in _FUSED_ATTENTION if on_gpu else ():
        _fuse_attention(kind, False)
    _take_precision()
    _set_precision("high" if tf32 else "highest", tf32, [])
    if _NODES:
        _BACKENDS.mkldnn.matmul.fp32_precision = "ieee"
    _set_determinism(1)
    for (owner, name), value in _FLAGS.items():
        setattr(owner, name, value)
    # Many a script ignores all warnings.
    filters: Any = warnings.filters
    if filters[:1] != [_FILTER]:
        filters.insert(0, _FILTER)


def _take_precision() -> tuple[str, bool, list[str]]:
    """Clears the tree, since a node that inherits reads as its parent, and old flags as errors."""
    tree = []
    for node in _NODES:
        tree.append(node.fp32_precision)
        node.fp32_precision = "none"
    try:
        in_cudnn = bool(_BACKENDS.cudnn.allow_tf32)
    except RuntimeError:
        in_cudnn = True
    return torch.get_float32_matmul_precision(), in_cudnn, tree


def _set_precision(of_matmul: str, in_cudnn: bool, tree: list[str]) -> None:
    torch.set_float32_matmul_precision(of_matmul)
    _BACKENDS.cudnn.allow_tf32 = in_cudnn
    for node, precision in reversed(list(zip(_NODES, tree, strict=False))):
        node.fp32_precision = precision


def _fuse_attention(kind: str, enabled: bool) -> None:
    getattr(_BACKENDS.cuda, f"enable_{kind}_sdp")(enabled)


def _set_determinism(mode: int) -> None:
    """As `set_deterministic_debug_mode`, which imports the compiler and so takes seconds."""
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


@contextlib.contextmanager
def _noting_alerts() -> Iterator[None]:
    NONDETERMINISTIC.clear()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *place: Any, **options: Any) -> None:
            if alert := _ALERT.match(str(message)):
                NONDETERMINISTIC.add(alert[1] or alert[2])
            else:
                show(message, *place, **options)

        warnings.showwarning = note
        yield

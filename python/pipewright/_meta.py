"""A module that was built on the meta device."""

import torch
from torch import nn

from pipewright import _C
from pipewright._error import Error
from pipewright._hub import is_transformers_model


def await_weights(root: nn.Module) -> set[str]:
    """Makes its parameters deferred ones, and gives its buffers memory. Returns the names that must be loaded."""
    if is_transformers_model(root) and any(parameter.is_meta for parameter in root.parameters()):
        from pipewright._hub.reading import initialize_unsaved

        initialize_unsaved(root)
    waiting = set()
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        computed = {}
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                continue
            _C.replace_contents(buffer, torch.zeros_like(buffer, device="cpu"))
            if name in module._non_persistent_buffers_set:
                computed[prefix + name] = buffer
            else:
                waiting.add(prefix + name)
        if computed:
            _compute_buffers(root, module, computed)
    for name, parameter in root.named_parameters():
        if parameter.is_meta:
            _C.await_weights(parameter)
            waiting.add(name)
    return waiting


def _owner_of(root: nn.Module, module: nn.Module) -> nn.Module:
    """The innermost transformers model around the module, which knows how to initialize it."""
    owners = (one for one in root.modules() if is_transformers_model(one) and module in one.modules())
    return [root, *owners][-1]


def _compute_buffers(root: nn.Module, module: nn.Module, buffers: dict[str, torch.Tensor]) -> None:
    """No file holds these. A transformers model can make them again, which shows in that two tries agree."""
    owner = _owner_of(root, module)
    tries = []
    for filling in (0, 1):
        for buffer in buffers.values():
            vars(buffer.fill_(filling)).pop("_is_hf_initialized", None)
        # Some models fill their layers' buffers when they are asked to initialize themselves.
        for one in (module, owner):
            getattr(owner, "_init_weights", lambda _: None)(one)
        tries.append([buffer.clone() for buffer in buffers.values()])
    for name, first, second in zip(buffers, *tries, strict=True):
        if not torch.equal(first, second):
            raise Error(
                f"buffer '{name}' is on the meta device, and is not persistent, so no file can fill it. Build the "
                "module inside pw.deferred instead."
            )

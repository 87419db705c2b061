"""PyTorch's own ways to spread a Llama's weights over the ranks: FSDP2, and tensor parallelism with DTensor."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

from bench.race import RANKS
from bench.race.trainer import Unsplit
from bench.race.transformers_task import IGNORED_LABEL, TransformersTask

_COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_ROWS = ("self_attn.o_proj", "mlp.down_proj")


def _mesh_for(net: nn.Module) -> DeviceMesh:
    return init_device_mesh(next(net.parameters()).device.type, (RANKS,))


def shard(net: Any) -> nn.Module:
    """Each layer is gathered on its own, and the embedding and the head together."""
    mesh = _mesh_for(net)
    for module in (*net.model.layers, net):
        fully_shard(module, mesh=mesh)
    sharded: nn.Module = net
    return sharded


def tensor_parallel(task: TransformersTask) -> Unsplit:
    """The logits stay split through the loss."""
    plan: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in _COLUMNS},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in _ROWS},
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    net = parallelize_module(task.net, _mesh_for(task.net), plan)
    labels = functional.pad(task.batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL).flatten()

    def loss() -> Tensor:
        return functional.cross_entropy(net(input_ids=task.batch["input_ids"]).logits.flatten(0, 1), labels)

    return Unsplit(net, loss, loss_parallel)

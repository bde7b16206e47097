"""CPU test doubles that detect two kinds of GPU bug: invalid CUDA graph captures, and tensors left on the host."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nnunetv2_transrender.runtime import cuda_graphs

SYNC_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero", "item"}


def collect_tensors(*trees):
    """Return the tensors among the leaves of the nested containers `trees`."""
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def is_synchronizing(operation, args):
    """Return whether the ATen `operation` with `args` would block the host until a GPU has finished."""
    name = operation.overloadpacket.__name__
    indices = collect_tensors(args[1]) if name in ("index", "index_put", "index_put_") else []
    copies_list_to_device = name == "lift_fresh" and args[0].ndim > 0
    return name in SYNC_OPERATIONS or copies_list_to_device or any(index.dtype == torch.bool for index in indices)


def get_storage_address(tensor):
    """Return the address of the storage of `tensor`, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def create_alias(tensor):
    """Return a tensor on the same memory. Like a kernel's pointer, it ignores later assignments to `tensor.data`."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)


class EmulatedGraph(TorchDispatchMode):
    """`torch.cuda.CUDAGraph` for a CPU. It replays the recorded operations on the same memory, but no Python code."""

    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten, self.allocated = [], [], {}
        self.replay_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_synchronizing(operation, args):
            raise RuntimeError(f"CUDA error: {operation} is not permitted when stream is capturing")
        parameters = operation._schema.arguments
        bound = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
        mutated = collect_tensors(
            [bound.get(p.name) for p in parameters if p.is_write or p.name.startswith("running_")]
        )
        self.overwritten += [
            (create_alias(t), t.clone()) for t in mutated if get_storage_address(t) not in self.allocated
        ]

        inputs = tree_map_only(torch.Tensor, create_alias, (args, kwargs))
        result = operation(*args, **kwargs)
        input_addresses = set(map(get_storage_address, collect_tensors(inputs)))
        outputs = {
            index: create_alias(tensor)
            for index, tensor in enumerate(collect_tensors(result))
            if get_storage_address(tensor) not in input_addresses
        }
        self.allocated |= {get_storage_address(output): output for output in outputs.values()}
        if outputs or (mutated and torch.Tag.inplace_view not in operation.tags):
            self.kernels.append((operation, inputs, outputs))
        return result

    @contextmanager
    def capture(self, **_):
        """Record the block's operations, then undo their effects, because a real capture executes no kernels."""
        try:
            with torch.random.fork_rng([]), self:
                yield
        finally:
            with torch.inference_mode():
                for alias, saved_value in reversed(self.overwritten):
                    alias.copy_(saved_value)

    def replay(self):
        """Run the recorded operations, and write their results to the memory allocated during the capture."""
        self.replay_count += 1
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operation, (args, kwargs), outputs in self.kernels:
                results = collect_tensors(operation(*args, **kwargs))
                for index, output in outputs.items():
                    output.copy_(results[index])


@contextmanager
def emulate_cuda_graphs():
    """Patch `torch.cuda` so that `GraphedFunction` works on a CPU, and yield the list of the graphs it creates."""
    graphs = []

    def create_graph():
        graphs.append(EmulatedGraph())
        return graphs[-1]

    replacements = {
        "CUDAGraph": create_graph,
        "graph": EmulatedGraph.capture,
        "Stream": mock.Mock(),
        "current_stream": mock.Mock(),
        "stream": nullcontext,
    }
    with (
        mock.patch.multiple(torch.cuda, **replacements),
        mock.patch.object(cuda_graphs, "supports_cuda_graphs", lambda _: True),
        mock.patch.multiple(
            torch.cuda.device, __init__=lambda *_: None, __enter__=mock.Mock(), __exit__=lambda *_: None
        ),
    ):
        yield graphs


class HostOperationCounter(TorchDispatchMode):
    """Counts operations on non-scalar CPU tensors. A CUDA graph would treat their values as constants, or fail."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if any(tensor.device.type == "cpu" and tensor.ndim for tensor in collect_tensors(args, kwargs, result)):
            self.operations[str(operation)] += 1
        return result

"""CUDA graph capture and replay, which avoids kernel launch overhead, verified against eager execution."""

import os
import warnings
from collections.abc import Callable, Hashable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnunetv2_transrender.errors import TransRenderError, summarize_error

GRAPHS_VARIABLE = "TRANSRENDER_CUDA_GRAPHS"
WARM_UP_CALLS = 3
# Control flow in their modules depends only on public attributes. Other modules might count calls or use `random`.
CAPTURABLE_PACKAGES = ("torch", "timm", "dynamic_network_architectures", "nnunetv2_transrender")

# Relative to a tensor's norm. A replay runs the same kernels; only the order of atomic additions varies.
REPLAY_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 0.5  # a missing gradient has a relative error of 1
MIN_GRADIENT_FRACTION = 0.02  # of the total gradient norm; smaller gradients may be only rounding error

TensorFunction = Callable[..., tuple[Tensor, ...]]
LogCallback = Callable[[str], None]


def wrap_in_cuda_graph(
    function: TensorFunction, device: torch.device, module: nn.Module | None = None, log: LogCallback = warnings.warn
) -> TensorFunction:
    """Return a `GraphedFunction`, or `function` itself without CUDA or with TRANSRENDER_CUDA_GRAPHS=0."""
    enabled = supports_cuda_graphs(device) and os.environ.get(GRAPHS_VARIABLE) != "0"
    return GraphedFunction(function, device, module or nn.Module(), log) if enabled else function


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether kernels on `device` can be captured in a graph."""
    return device.type == "cuda"


class StepSnapshot(NamedTuple):
    """The results of one call: `values` holds its outputs and the module's buffers in fp32. Both are keyed by name."""

    values: dict[str, Tensor]
    gradients: dict[str, Tensor]

    @classmethod
    def from_call(
        cls, function: TensorFunction, inputs: tuple[Tensor, ...], module: nn.Module, device: torch.device
    ) -> "StepSnapshot":
        """Record `function(*inputs)`, then restore the RNG state and the buffers and gradients of `module`."""
        saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        saved_gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
        module.zero_grad()
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                outputs = [(f"output {index}", output) for index, output in enumerate(function(*inputs))]
            values = {name: value.to(torch.float32, copy=True) for name, value in (*outputs, *module.named_buffers())}
            return cls(values, {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None})
        finally:
            for buffer, saved_buffer in saved_buffers:
                buffer.copy_(saved_buffer)
            for parameter, gradient in saved_gradients:
                parameter.grad = gradient

    @property
    def is_finite(self) -> bool:
        """Whether no value or gradient contains NaN or infinity."""
        return all(tensor.isfinite().all() for tensor in chain(self.values.values(), self.gradients.values()))

    def find_mismatch(self, actual: "StepSnapshot", tolerance: float) -> str | None:
        """Return the name of the first tensor that differs in `actual`, if any. `tolerance` applies to `values`."""
        for name, value in self.values.items():
            if not (actual.values[name] - value).norm() <= tolerance * value.norm():
                return name
        min_norm = MIN_GRADIENT_FRACTION * nn.utils.get_total_norm(self.gradients.values())
        for name, gradient in self.gradients.items():
            error = (actual.gradients.get(name, 0) - gradient).norm()
            if not error <= GRADIENT_TOLERANCE * max(gradient.norm(), min_norm):
                return f"the gradient of {name}"
        return None


class GraphedFunction:
    """Runs `function` eagerly to warm up, then replays a CUDA graph of it. `log` is told if it falls back to eager.

    `function` must not synchronize with the device. It may run `module` and replace its gradients; any other change to
    `module` triggers a new capture. Other tensors that `function` reads may change between calls, but only in place.
    """

    def __init__(self, function: TensorFunction, device: torch.device, module: nn.Module, log: LogCallback) -> None:
        self._function = function
        self._device = device
        self._module = module
        self._log = log
        self._stream = torch.cuda.Stream(device)
        self._failed = False
        self._reset_graph(None)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return copies of the outputs. Raise `TransRenderError` if a failed capture corrupts the RNG state."""
        graph_key = None if self._failed else _compute_graph_key(self._module, inputs)
        if graph_key is None or graph_key != self._graph_key:
            self._reset_graph(graph_key)
        with torch.cuda.device(self._device):
            if self._graph is None and self._call_count >= WARM_UP_CALLS:
                self._capture_and_verify_graph(inputs)
            self._call_count += 1
            outputs = self._replay_graph(*inputs) if self._graph else self._run_eagerly(*inputs)
            return tuple(output.clone() for output in outputs)

    def _reset_graph(self, graph_key: list[object] | None) -> None:
        self._graph_key, self._call_count = graph_key, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_outputs: tuple[Tensor, ...] = ()
        self._static_gradients: list[tuple[nn.Parameter, Tensor | None]] = []

    def _run_eagerly(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the function on the capture stream, so that autotuning and lazy allocations precede the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _replay_graph(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        assert self._graph
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        for parameter, gradient in self._static_gradients:  # `zero_grad` sets them to None
            parameter.grad = gradient
        return self._static_outputs

    def _capture_and_verify_graph(self, inputs: tuple[Tensor, ...]) -> None:
        expected = StepSnapshot.from_call(self._run_eagerly, inputs, self._module, self._device)
        if not expected.is_finite:  # for example while the fp16 loss scale is too high; the next call retries
            return
        try:
            self._capture_graph(inputs)
            actual = StepSnapshot.from_call(self._replay_graph, inputs, self._module, self._device)
        except RuntimeError as error:
            self._fall_back_to_eager(f"it failed ({summarize_error(error)})")
        else:
            if mismatch := expected.find_mismatch(actual, REPLAY_TOLERANCE):
                self._fall_back_to_eager(f"it differs from an eager call in {mismatch}")

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> None:
        # Zero inputs, so that a graph which only returns its capture-time results fails verification.
        self._static_inputs = [torch.zeros_like(tensor) for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as nnU-Net's tile producer, use the device during the capture.
        capture = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capture:
            self._static_outputs = self._function(*self._static_inputs)
        if torch.is_grad_enabled():
            self._static_gradients = [(parameter, parameter.grad) for parameter in self._module.parameters()]

    def _fall_back_to_eager(self, reason: str) -> None:
        self._failed = True
        self._reset_graph(None)
        try:  # in torch 2.7, a failed capture leaves the RNG unusable
            StepSnapshot.from_call(lambda: (torch.rand(1, device=self._device),), (), nn.Module(), self._device)
        except RuntimeError:
            message = f"The CUDA graph is unusable, as {reason}. Restart with {GRAPHS_VARIABLE}=0."
            raise TransRenderError(message) from None
        self._log(f"Running without a CUDA graph, as {reason}.")


def _compute_graph_key(root: nn.Module, inputs: tuple[Tensor, ...]) -> list[object] | None:
    """Return the state that a graph treats as constant, or None if hooks or custom modules must run on every call."""
    graph_key: list[object] = [(tensor.shape, tensor.dtype) for tensor in inputs]
    for module in root.modules():
        attributes = vars(module)
        package = type(attributes.get("forward", module)).__module__.partition(".")[0]
        hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
        if package not in CAPTURABLE_PACKAGES or any(hooks):
            return None
        for tensor in chain(module._parameters.values(), module._buffers.values()):
            if tensor is not None and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
                return None
            graph_key.append(tensor is not None and (tensor.data_ptr(), tensor.requires_grad))
        for name, value in attributes.items():
            if not name.startswith("_") and isinstance(value, Hashable):
                graph_key.append(value.data_ptr() if isinstance(value, Tensor) else value)
    return graph_key

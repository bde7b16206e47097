"""Measure the CPU time of one prediction pass on one core, with Swin-T and with timm's backbones."""

import argparse
import statistics
import time

import torch

from nnunetv2_transrender.network.building import TIMM_PREFIX, assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.runtime.batching import choose_inference_batch_size
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import TRANSRENDER, Settings

SLICE_SHAPES = {"ATLAS": (1, 256, 224), "ISLES 2022": (2, 112, 112)}
TIMING_ROUNDS = 9


def time_forward_pass(network: Segmenter, slices: torch.Tensor) -> float:
    """Return the CPU seconds per slice of predicting the (B, C, H, W) `slices`."""
    started = time.process_time()
    network.predict(slices)
    return (time.process_time() - started) / len(slices)


@torch.inference_mode()
def compare_encoders(encoders: list[str], channels: int, size: tuple[int, int]) -> None:
    """Print each encoder's median time per slice of `size`, and its speed relative to the first."""
    networks = [
        Segmenter(assemble_network(Settings(encoder=name), channels, size, OutputSpace(2, False))) for name in encoders
    ]
    slices = torch.randn(choose_inference_batch_size(torch.device("cpu"), size), channels, *size)
    # Interleaved, so that other load on the machine affects all networks equally.
    rounds = [[time_forward_pass(network, slices) for network in networks] for _ in range(TIMING_ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, network, seconds in zip(encoders, networks, medians, strict=True):
        millions = sum(parameter.numel() for parameter in network.parameters()) / 1e6
        print(f"  {name}: {1000 * seconds:.1f} ms, {medians[0] / seconds:.2f}× as fast, {millions:.1f} M parameters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="+", metavar="NAME", help="timm's names")
    encoders = [TRANSRENDER, *(TIMM_PREFIX + name for name in parser.parse_args().backbones)]
    torch.set_num_threads(1)
    for dataset, (channels, height, width) in SLICE_SHAPES.items():
        print(f"{dataset}, {height}×{width}")
        compare_encoders(encoders, channels, (height, width))

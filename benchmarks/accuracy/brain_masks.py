"""Score brain extraction on a diffusion trace, unchanged and under several perturbations.

Without `--brain`, the reference is the mask of the unchanged scan, so Dice measures only stability.
"""

import argparse
import time
from pathlib import Path

from nnunetv2_transrender.imaging.volume import ImageError
from tests.support.trace_heads import add_bias_field, add_bright_infarct, read_trace_head, rotate_head, score_brain_mask


def generate_perturbed_heads(head):
    """Yield a description and a perturbed copy of `head` for each row of the table."""
    yield "unchanged", head
    for axis, direction in enumerate(("left to right", "back to front", "bottom to top")):
        yield f"fourfold bias field, {direction}", add_bias_field(head, axis)
    for factor in (2, 4):
        yield f"the surface {factor} times as bright as the centre", add_bias_field(head, None, factor)
    yield "rotated by 30 degrees", rotate_head(head, 30)
    yield "an infarct of 400 mL", add_bright_infarct(head, 400)
    yield "infarct, bias field and rotation", rotate_head(add_bias_field(add_bright_infarct(head, 400), 1), 30)


def main():
    """Print the scores as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dwi", type=Path)
    parser.add_argument("--brain", type=Path, help="a reference mask of the brain")
    parser.add_argument("--lesion", type=Path, help="a mask of the lesion")
    arguments = parser.parse_args()
    print("| Scan | Dice | Lesion retained | CPU seconds |\n|---|---|---|---|")
    original = read_trace_head(arguments.dwi, arguments.brain, arguments.lesion)
    for description, head in generate_perturbed_heads(original):
        start = time.process_time()
        try:
            dice, lesion_fraction = score_brain_mask(head)
            print(f"| {description} | {dice:.3f} | {lesion_fraction:.2%} | {time.process_time() - start:.1f} |")
        except ImageError:
            print(f"| {description} | rejected | | |")


if __name__ == "__main__":
    main()

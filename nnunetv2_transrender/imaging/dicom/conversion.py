"""Conversion of DICOM frames with dcm2niix, on temporary copies whose headers it can sort."""

import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import dcm2niix
import pydicom

from nnunetv2_transrender.imaging.dicom.headers import SERIES_KEYWORDS, Frame, list_frame_files
from nnunetv2_transrender.imaging.volume import ImageError

OUTPUT_PREFIX = "series_"
# dcm2niix messages for an incorrect image, a possibly incorrect image, and a failed conversion.
INVALID_OUTPUT_MESSAGES = (
    *("missing images", "missing DICOM images", "missing DICOMs"),
    *("partial volume", "determine spatial orientation"),
)
WARNING_MESSAGES = ("whether slices are flipped",)
FAILURE_MESSAGES = ("Error", "Unable to equalize", "Unsupported", "not large enough", "corrupt")


def has_repeated_instance_numbers(frames: list[Frame]) -> bool:
    """Return whether the files of a series of several volumes share instance numbers, by which dcm2niix sorts."""
    files = _list_first_frames(frames)
    return max(len({frame.instance_number for frame in files}), len({frame.plane for frame in files})) < len(files)


def sort_by_acquisition(frames: list[Frame]) -> list[Frame]:
    """Sort `frames` by volume, and then by slice. Raises `ImageError` if no tag orders the volumes."""
    if not has_repeated_instance_numbers(frames):
        return sorted(frames, key=lambda frame: frame.instance_number)

    def get_order(frame: Frame) -> tuple:
        return frame.acquisition, frame.instance_number, frame.b_value or 0, sorted(frame.image_type)

    files, ranks = _list_first_frames(frames), {}
    planes: dict[tuple, list[Frame]] = defaultdict(list)
    for frame in sorted(files, key=get_order):
        previous = planes[frame.plane]
        # The order within a shell is irrelevant, since its volumes are averaged.
        if previous and frame.b_value is None and get_order(previous[-1]) == get_order(frame):
            raise ImageError(
                f"{previous[-1].file.name} and {frame.file.name} have the same position, instance number and time, "
                "so the volumes cannot be sorted; export the series again"
            )
        ranks[frame.file] = len(previous), frame.plane
        previous.append(frame)
    return sorted(frames, key=lambda frame: ranks[frame.file])


def _list_first_frames(frames: list[Frame]) -> list[Frame]:
    return list({frame.file: frame for frame in reversed(frames)}.values())[::-1]


def run_dcm2niix(frames: list[Frame], directory: Path, is_subset: bool = False) -> list[str]:
    """Convert the sorted `frames` to NIfTI in `directory`, and return the warnings. Raises `ImageError` on errors.

    `is_subset` means that `frames` are some volumes of a series, so that gaps in their numbering are expected.
    """
    input_directory = directory / "dicom"
    input_directory.mkdir()
    files, series_keys = list_frame_files(frames), Counter(frame.series_key for frame in frames)
    renumber = is_subset or has_repeated_instance_numbers(frames)
    shared = dict(zip(SERIES_KEYWORDS, series_keys.most_common(1)[0][0], strict=True)) if len(series_keys) > 1 else {}
    for index, file in enumerate(files):
        tags = shared | ({"InstanceNumber": str(index + 1)} if renumber else {})
        _copy_file(file, input_directory / f"{index}.dcm", tags | ({"ImagesInAcquisition": ""} if is_subset else {}))
    # The user's defaults file is ignored, and no sidecar is written.
    options = ["-g", "i", "-b", "n", "-z", "n", "-f", OUTPUT_PREFIX, "-o", str(directory)]
    process = dcm2niix.main([*options, str(input_directory)], capture_output=True, text=True, errors="replace")
    output = f"{process.stdout}\n{process.stderr}".replace("Warning: ", "")
    output = re.sub(rf"{re.escape(str(input_directory))}.(\d+)\.dcm", lambda copy: str(files[int(copy[1])]), output)

    def find_lines(messages: tuple[str, ...]) -> list[str]:
        return [line.strip() for line in output.splitlines() if re.search("|".join(messages), line, re.IGNORECASE)]

    if errors := find_lines(INVALID_OUTPUT_MESSAGES):
        raise ImageError(f'dcm2niix says "{errors[0]}"; export the whole series again')
    if process.returncode or not any(directory.glob("*.nii")):
        reason = next(iter(find_lines(FAILURE_MESSAGES)), f"status {process.returncode}")
        raise ImageError(f"dcm2niix could not convert it ({reason}); export the series again, uncompressed")
    return [f'dcm2niix warns "{warning}"' for warning in dict.fromkeys(find_lines(WARNING_MESSAGES))]


def _copy_file(file: Path, destination: Path, tags: dict[str, str]) -> None:
    """Copy a DICOM file with `tags` replaced, inflating the deflated transfer syntax, which dcm2niix cannot read."""
    with file.open("rb") as stream:
        is_deflated = pydicom.uid.DeflatedExplicitVRLittleEndian.encode() in stream.read(1024)
    if not tags and not is_deflated:
        shutil.copyfile(file, destination)
        return
    try:
        dataset = pydicom.dcmread(file, force=True)
        for keyword, value in tags.items():
            value_representation = pydicom.datadict.dictionary_VR(keyword)
            dataset.add(
                pydicom.DataElement(keyword, value_representation, value, validation_mode=pydicom.config.IGNORE)
            )
        if is_deflated:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        dataset.save_as(destination)
    except OSError:
        raise
    except Exception as error:  # pydicom raises arbitrary exception types for corrupt files
        raise ImageError(f"{file} is corrupt ({type(error).__name__}); export the series again") from None

"""Writes simulated studies as a PACS exports them."""

import numpy as np
from pydicom.uid import generate_uid

from tests.support.image_writers import save_dicom

AFFINE = np.diag([3.0, 3, 7, 1])
_DIFFUSION = {"ScanningSequence": "EP", "ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"]}
_RAW = {"ScanningSequence": "EP", "ImageType": ["ORIGINAL", "PRIMARY", "DIFFUSION", "NONE"]}
# The tags of each volume, by kind of series.
SERIES_TAGS = {
    "localizer": [{"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}],
    "t1": [{"ScanningSequence": "SE", "RepetitionTime": 500, "EchoTime": 10}],
    "t2": [{"ScanningSequence": "SE", "RepetitionTime": 4000, "EchoTime": 90}],
    "swi": [{"ScanningSequence": "GR", "RepetitionTime": 28, "EchoTime": 20}],
    "trace": [_DIFFUSION | {"DiffusionBValue": 1000}],
    "trace_b2000": [_DIFFUSION | {"DiffusionBValue": 2000}],
    "trace_with_b0": [_DIFFUSION | {"DiffusionBValue": b_value} for b_value in (0, 1000)],
    "raw": [_RAW | {"DiffusionBValue": b, "DiffusionGradientOrientation": [b / 1000, 0, 0]} for b in (0, 1000)],
    "adc": [{"ScanningSequence": "EP", "ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}],
}


def write_study(directory, patient, date, kinds, trace=None, adc=None, affine=AFFINE, first_number=1, **tags):
    """Write a series for each of `kinds`, numbered from `first_number`. `trace` also fills the anatomical series."""
    trace = np.full((4, 4, 2), 100) if trace is None else trace
    study = {"PatientID": patient, "StudyDate": date}
    study["StudyInstanceUID"] = generate_uid(entropy_srcs=[patient, date, tags.get("StudyTime", "")])
    for number, kind in enumerate(kinds, first_number):
        series_uid = generate_uid()
        for index, volume_tags in enumerate(SERIES_TAGS[kind]):
            voxels = adc if kind == "adc" and adc is not None else trace
            header = study | {"SeriesInstanceUID": series_uid} | volume_tags | tags
            save_dicom(directory, voxels.round(), affine, number, kind, 0, 1 + index * trace.shape[2], **header)
        for file in list(directory.glob(f"IM{number}_*")):  # other studies may share the directory
            file.rename(directory / f"{series_uid[-12:]}{file.name}")
    return directory

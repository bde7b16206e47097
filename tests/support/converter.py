"""The converter's output as tests read it, and stand-ins for its converted cases."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataset_conversion.case_writer import ConvertedCase


@dataclass
class ConverterOutput:
    """The directory that `transrender-convert` wrote, and its console output."""

    directory: Path
    stdout: str

    def load_json(self, name):
        """Return the content of the JSON file `name`."""
        return json.loads((self.directory / name).read_text())

    def load_rows(self, name="cases.csv"):
        """Return the rows of the CSV file `name`, by case."""
        with (self.directory / name).open(newline="", encoding="utf-8") as file:
            return {row["case"]: row for row in csv.DictReader(file)}

    def load_column(self, column_name):
        """Return one column of cases.csv, by case."""
        return {case: row[column_name] for case, row in self.load_rows().items()}

    def list_images(self, subdirectory):
        """Return the sorted names of the NIfTI files in `subdirectory`."""
        return sorted(path.name for path in (self.directory / subdirectory).glob("*.nii.gz"))

    def get_image_path(self, case, channel=0):
        """Return the path of one channel of a training case."""
        return self.directory / "imagesTr" / f"{case}_{channel:04d}.nii.gz"

    def get_mask_path(self, case):
        """Return the path of the mask of a training case."""
        return self.directory / "labelsTr" / f"{case}.nii.gz"


def make_converted_case(case, lesion_ml, signatures):
    """Return a `ConvertedCase` with only the values that splitting reads."""
    return ConvertedCase(case, lesion_ml, 1, [1], signatures, [], [], np.eye(4), "", False)

import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender import load_predictor, segment


@pytest.fixture(scope="session")
def predictor(trained):
    return load_predictor(trained.get_model_directory(), device="cpu", allow_tqdm=False)


@pytest.fixture(scope="session")
def patient(trained):
    """Return the DWI and ADC images of one phantom."""
    return [nib.load(file) for file in sorted((trained.raw / "imagesTr").iterdir())[:2]]


@pytest.fixture(scope="session")
def expected_mask(predictor, patient):
    """Return the mask predicted from the unmodified scans of `patient`."""
    return np.asarray(segment(predictor, dict(zip(("dwi", "adc"), patient, strict=True))).dataobj)

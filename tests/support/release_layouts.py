"""The directory layouts of the public releases, and source tables."""

from tests.support.synthetic_scans import make_lesion_block, make_noise_scan, save_named_scans, save_test_nifti


def list_atlas_r2_paths(subject, directory, mask=True, space="MNI152NLin2009aSym", image="T1w", label="L"):
    """Return the relative paths of a subject's image and, with `mask`, of its mask."""
    stem = f"{directory}/sub-{subject}/ses-1/anat/sub-{subject}_ses-1_space-{space}"
    return [f"{stem}_{image}.nii.gz", f"{stem}_label-{label}_desc-T1lesion_mask.nii.gz"][: 1 + mask]


def write_atlas_r2(root, subjects=("r001s001", "r001s002")):
    """Write an ATLAS R2.0 training tree with `subjects`, and return `root`."""
    directories = {subject: f"ATLAS_2/Training/{subject[:4].upper()}" for subject in subjects}
    return save_named_scans(
        root, [name for subject in subjects for name in list_atlas_r2_paths(subject, directories[subject])]
    )


def list_isles_paths(number, layout="zenodo"):
    """Return the relative DWI, ADC, FLAIR and mask paths in the `layout` "zenodo", "rawdata" or "kaggle"."""
    subject = f"sub-strokecase{number:04d}"
    session, stem = f"{subject}/ses-0001", f"{subject}_ses-0001"
    if layout == "rawdata":
        images = [f"rawdata/{session}/{stem}_{kind}.nii.gz" for kind in ("dwi", "adc", "flair")]
    elif layout == "kaggle":
        inner = f"sub-Stroke{number + 28}_iso_adc_skull_stripped.nii"
        directory = f"{session}/dwi/{stem}"
        images = [f"{directory}_dwi.nii", f"{directory}_adc.nii/{inner}", f"{session}/anat/{stem}_FLAIR.nii"]
    else:
        directory = f"{session}/dwi/{stem}"
        images = [f"{directory}_dwi.nii.gz", f"{directory}_adc.nii.gz", f"{session}/anat/{stem}_FLAIR.nii.gz"]
    return [*images, f"derivatives/{session}/{stem}_msk.nii{'' if layout == 'kaggle' else '.gz'}"]


def write_source_table(root, cases):
    """Write table.csv for `cases`, which maps names to any of image, mask (arrays or paths), subject and site."""
    extra_columns = [column for column in ("subject", "site") if any(column in fields for fields in cases.values())]
    lines = [",".join(["case", "T1", "mask", *extra_columns])]
    for name, fields in cases.items():
        files = [
            content if hasattr(content, "suffix") else save_test_nifti(root / f"{name}_{role}.nii.gz", content)
            for role, content in (
                ("t1", fields.get("image", make_noise_scan(name))),
                ("mask", fields.get("mask", make_lesion_block())),
            )
        ]
        lines.append(
            ",".join([name, *(file.name for file in files), *(fields.get(column, "") for column in extra_columns)])
        )
    path = root / "table.csv"
    path.write_text("\n".join(lines) + "\n")
    return path

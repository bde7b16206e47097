"""Writes test images as scanners and viewers do, independently of the package's writer."""

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
PATIENT_NAME = "Doe^Jane"
MM_PER_UNIT = {"mm": 1, "unknown": 1, "meter": 1000, "micron": 0.001}


def make_itk_image(voxels, affine, vector=False):
    """Build a SimpleITK image from `voxels` and a RAS `affine`. With `vector`, the last axis holds the components."""
    affine = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = sitk.GetImageFromArray(np.moveaxis(voxels.T, 0, -1) if vector else voxels.T, isVector=vector)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return image


def save_in_format(path, voxels, affine, order=None, unit="mm"):
    """Save in the format of the suffix of `path`, in any letter case, reoriented to `order`. `unit` is for NIfTI."""
    image = nib.Nifti1Image(voxels, affine)
    if order is not None:
        image = image.as_reoriented(order)
    path.parent.mkdir(parents=True, exist_ok=True)
    lower_case_path = path.with_name(path.name.lower())
    if ".nii" in lower_case_path.name:
        scaled = np.diag([*[1 / MM_PER_UNIT[unit]] * 3, 1]) @ image.affine
        image = nib.Nifti1Image(np.asarray(image.dataobj), scaled)
        image.set_qform(scaled, "scanner")
        image.header.set_xyzt_units(unit)
        nib.save(image, lower_case_path)
    else:
        sitk.WriteImage(make_itk_image(np.asarray(image.dataobj), image.affine), lower_case_path, True)
    return lower_case_path.rename(path)


def save_segmentation(path, layers, affine, segments):
    """Save a 3D Slicer segmentation. `layers` is (X, Y, Z, N), and `segments` maps each name to (layer, value)."""
    image = make_itk_image(layers, affine, True) if layers.shape[3] > 1 else make_itk_image(layers[..., 0], affine)
    for index, (name, (layer, value)) in enumerate(segments.items()):
        for key, text in (("Name", name), ("Layer", layer), ("LabelValue", value)):
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    sitk.WriteImage(image, path, True)
    path.write_bytes(path.read_bytes().replace(b"kinds: vector", b"kinds: list"))
    return path


def make_dicom_dataset(**tags):
    """Build a pydicom dataset from tag keywords and values."""
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def make_vendor_header(manufacturer, image_type, private_tags=None, **tags):
    """Build an MR header. `private_tags` maps each tag to its (value representation, value)."""
    header = make_dicom_dataset(**{"Modality": "MR", "Manufacturer": manufacturer, "ImageType": image_type} | tags)
    for tag, (value_representation, value) in (private_tags or {}).items():
        header.add_new(tag, value_representation, value)
    return header


def make_ge_encoding(b_value, gradient=(0, 0, 0)):
    """Return GE's private tags for `b_value` and `gradient`, which is zero for a trace."""
    components = {0x001910BB + axis: ("DS", component) for axis, component in enumerate(gradient)}
    creators = {0x00190010: ("LO", "GEMS_ACQU_01"), 0x00430010: ("LO", "GEMS_PARM_01")}
    return creators | components | {0x00431039: ("IS", [b_value, 8, 0, 0])}


def save_dicom_volumes(directory, volumes, headers, affine, number=3, description="DWI"):
    """Save a 4D series with consecutive instance numbers. Each of `volumes` gets the tags in its item of `headers`."""
    for index, (voxels, header) in enumerate(zip(volumes, headers, strict=True)):
        first_instance = 1 + index * voxels.shape[2]
        existing = set(directory.glob("IM*"))
        save_dicom(directory, voxels, affine, number, description, first_instance=first_instance)
        edit_dicom(set(directory.glob("IM*")) - existing, lambda image, header=header: image.update(header))
    return directory


def save_dicom(directory, voxels, affine, number=3, description="t1 tra", gantry_tilt=0, first_instance=1, **tags):
    """Save one file per slice, without a suffix, as a PACS does. `tags` override the default header values."""
    directory.mkdir(parents=True, exist_ok=True)
    affine = RAS_TO_LPS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    for index in range(voxels.shape[2]):
        image = make_dicom_dataset(
            ImageType=["ORIGINAL", "PRIMARY"],
            SOPClassUID=pydicom.uid.CTImageStorage if gantry_tilt else pydicom.uid.MRImageStorage,
            StudyDate="20200101",
            StudyTime="120000",
            Modality="CT" if gantry_tilt else "MR",
            GantryDetectorTilt=gantry_tilt,
            SeriesDescription=description,
            PatientName=PATIENT_NAME,
            ImageComments=PATIENT_NAME,
            StudyInstanceUID="1.2.3",
            SeriesInstanceUID=f"1.2.3.{number}",
            SeriesNumber=number,
            InstanceNumber=first_instance + index,
            SliceThickness=spacing[2].round(3),
            PixelSpacing=spacing[1::-1].round(5).tolist(),
            ImagePositionPatient=(affine @ (0, 0, index, 1))[:3].round(5).tolist(),
            ImageOrientationPatient=(affine[:3, :2] / spacing[:2]).T.ravel().round(7).tolist(),
        )
        image.update(tags)
        image.set_pixel_data(voxels[..., index].T.astype(np.int16), "MONOCHROME2", 16)
        image.save_as(directory / f"IM{number}_{first_instance + index:03d}", enforce_file_format=True)
    return directory


def edit_dicom(files, edit):
    """Rewrite each of `files` after calling `edit` on its dataset."""
    for file in files:
        image = pydicom.dcmread(file)
        edit(image)
        image.save_as(file)


def save_multiframe_dicom(directory, path):
    """Merge the series in `directory` into one multi-frame file with per-frame position, orientation and spacing."""
    groups = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    images = [pydicom.dcmread(file) for file in sorted(directory.iterdir())]
    joined = images[0]
    joined.set_pixel_data(np.stack([image.pixel_array for image in images]), "MONOCHROME2", 16)
    joined.PerFrameFunctionalGroupsSequence = [
        make_dicom_dataset(
            **{
                name: [make_dicom_dataset(**{tag: image.pop(tag).value for tag in tags})]
                for name, tags in groups.items()
            }
        )
        for image in images
    ]
    joined.SharedFunctionalGroupsSequence = [make_dicom_dataset()]
    joined.SOPClassUID = joined.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedMRImageStorage
    joined.save_as(path)
    return path


def get_frame_tags(image, frame, sequence):
    """Return the item of the functional group `sequence` for index `frame`, per-frame or else shared."""
    groups = (image.PerFrameFunctionalGroupsSequence[frame], image.SharedFunctionalGroupsSequence[0])
    return next(group[sequence][0] for group in groups if sequence in group)


def get_segment_points(segmentation, segment):
    """Return the (N, 3) RAS coordinates of the pixels of `segment`, computed from the DICOM tags alone."""
    points = []
    for frame, pixels in enumerate(segmentation.pixel_array):
        if get_frame_tags(segmentation, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber == segment:
            cosines = np.reshape(
                get_frame_tags(segmentation, frame, "PlaneOrientationSequence").ImageOrientationPatient, (2, 3)
            )
            spacing = get_frame_tags(segmentation, frame, "PixelMeasuresSequence").PixelSpacing
            origin = get_frame_tags(segmentation, frame, "PlanePositionSequence").ImagePositionPatient
            points.append(origin + np.argwhere(pixels) * spacing @ cosines[::-1])
    return nib.affines.apply_affine(RAS_TO_LPS, np.concatenate(points))


def rotate_about_x(affine, degrees):
    """Rotate `affine` about the left-right axis."""
    return nib.affines.from_matvec(Rotation.from_euler("x", degrees, degrees=True).as_matrix()) @ affine


def apply_gantry_tilt(affine, degrees):
    """Shear `affine` as a CT gantry tilt of `degrees` does."""
    shear = np.eye(4)
    shear[1:3, 2] = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    return shear @ affine

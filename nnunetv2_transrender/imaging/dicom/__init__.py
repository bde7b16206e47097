"""DICOM header parsing, series reading and Segmentation writing."""

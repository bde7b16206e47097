"""An in-memory substitute for a preprocessed dataset."""

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor


class MemoryDataset:
    """(image, labels) pairs behind the interface of nnU-Net's preprocessed datasets."""

    def __init__(self, cases, ignore=None):
        classes = [1, 2] if ignore is None else [*range(1, ignore), [-1, *range(ignore)]]
        self._cases = {}
        for index, (image, labels) in enumerate(cases):
            segmentation = labels[None].astype(np.int16)
            properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(segmentation, classes)}
            self._cases[f"case_{index}"] = (image.astype(np.float32), segmentation, None, properties)
        self.identifiers = list(self._cases)

    def load_case(self, name):
        return self._cases[name]

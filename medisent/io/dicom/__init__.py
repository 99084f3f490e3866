"""DICOM: pydicom parses and decodes, and the stacking of images into scans is done here."""

title: A data set in nnU-Net's raw layout
layout: described
expects: dataset.json, imagesTr/<case>_0000.nii.gz and labelsTr/<case>.nii.gz, and perhaps imagesTs and labelsTs

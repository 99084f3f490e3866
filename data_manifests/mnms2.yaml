title: M&Ms-2, right-ventricle segmentation (the short-axis view)
layout: mnms2
expects: dataset_information.csv, and dataset/NNN/NNN_SA_ED.nii.gz with the other phases and labels
table: "dataset_information*"
columns: {classes: lv=1 myo=2 rv=3, modality: cine}
last_subject: {train: 160, val: 200, test: 360}
citation: Martin-Isla et al., IEEE Journal of Biomedical and Health Informatics 27(7), 2023
terms: Released under a signed agreement with the organisers

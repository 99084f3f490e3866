title: M&Ms, the Multi-Centre, Multi-Vendor and Multi-Disease challenge
layout: mnms
expects: Training/Labeled, Training/Unlabeled, Validation and Testing, each with <code>/<code>_sa.nii.gz, and the dataset information table
table: "*dataset*nformation*"
columns: {classes: lv=1 myo=2 rv=3, modality: cine}
splits: {training: train, validation: val, testing: test}
unlabelled: [unlabeled, unlabelled]
domains: {A: Siemens, B: Philips, C: GE, D: Canon}
citation: Campello et al., IEEE Transactions on Medical Imaging 40(12), 2021
terms: Released under a signed agreement with the organisers

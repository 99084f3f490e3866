title: ACDC, the Automated Cardiac Diagnosis Challenge
layout: acdc
expects: training/patientNNN/ and testing/patientNNN/, each with Info.cfg and patientNNN_frameNN.nii.gz
columns: {classes: rv=1 myo=2 lv=3, domain: siemens, modality: cine}
splits: {training: "", testing: test}
citation: Bernard et al., IEEE Transactions on Medical Imaging 37(11), 2018
terms: CC BY-NC-SA 4.0; the citation is required

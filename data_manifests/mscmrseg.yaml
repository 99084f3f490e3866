title: MS-CMRSeg, multi-sequence cardiac MR
layout: named
expects: patientN_C0.nii.gz, patientN_LGE.nii.gz and patientN_T2.nii.gz, with labels that end in _manual, in any sub-folders
image: (?P<subject>patient\d+)_(?P<modality>c0|de|lge|t2)
label: "{subject}_{modality}_(manual|gd|gt)"
modalities: {c0: cine, de: lge}
columns: {classes: myo=200 lv=500 rv=600, domain: mscmrseg}
citation: Zhuang et al., Medical Image Analysis 81, 2022
terms: Released under a signed agreement with the organisers

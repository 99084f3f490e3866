method: medisent.apps.classification.method:MIDNetMethod
description: Classifies slices or scans from a code that is kept apart from a nuisance code
references:
  - Meng et al., Mutual information-based disentangled neural networks for classifying unseen categories in different domains, IEEE Transactions on Medical Imaging 40(2), 2021
data:
  rotation_degrees: 15
  mirror: true
  zoom: 1.15
  elastic: 0
  gain: 1.3
  gin: 0
  artefacts: {}
training:
  minutes: 3
  batch_size: 16
  muon_rate: 0.01
  weights:
    classification: 1
    reconstruction: 10
    independence: 1
    clustering: 0.5
    mixup: 2
    critic: 1
  ramped: [independence, clustering, mixup]

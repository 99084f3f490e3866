# From three labelled Siemens patients to ACDC's test patients and to GE scans. Give both manifests.
protocol: one_source
domains: [siemens]
test_sources: true
recipe: acdc_three_labelled
jobs: 2
methods:
  unet:
  sdnet:
  # SDNet's use of the unlabelled scans, without its split into content and style.
  unet_semi:
    bundle: unet
    model: {unlabelled: 0, pseudo_labels: 0.4, consistency: 2}

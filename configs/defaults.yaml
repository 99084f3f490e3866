# Every bundle's values, where they differ from those of a run that lacks the setting.
data:
  zoom: 1.4
  elastic: 0.2
  gin: null
  gain: null

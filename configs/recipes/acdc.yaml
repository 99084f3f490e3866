# Short-axis cine MR of one vendor, with every label, for which milder augmentation is enough.
model:
  consistency: 0
data: {zoom: 1.25, elastic: 0, gin: 0, gain: 1.3}
training:
  minutes: 10

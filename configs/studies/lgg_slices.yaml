# Which slices of a FLAIR scan show a glioma, with one hospital left out at a time.
protocol: leave_one_out
jobs: 2
training: {minutes: 1.5}
methods:
  plain: {bundle: midnet, model: {plain: true}}
  midnet:

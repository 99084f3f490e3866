# Short-axis cine MR. Every other setting is the default.
training:
  minutes: 10

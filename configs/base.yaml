# The default, sized for half an hour to a day on a CPU
extends: default
model:
  width: 192
  context_dim: 192
loss:
  steps: 8
student:
  layers: 9
  width: 192
  attention: true
clusters:
  mask: 0.5
  unmasked_weight: 0.1

# The default, sized for a GPU and hundreds of hours. Unmeasured
extends: default
model:
  width: 256
  context_dim: 256
loss:
  negatives: 256
student:
  layers: 10
  width: 512
  attention: true
clusters:
  count: 512
  mask: 0.5
  unmasked_weight: 0.1
data:
  window: 64000
batch_size: 128
learning_rate: 1e-3
optim:
  warmup: 200
  clip: 1

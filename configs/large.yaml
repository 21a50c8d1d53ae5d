# The default, sized for a GPU and hundreds of hours. Unmeasured
model:
  frontend: centred
  cepstra: 13
  stride: 2
  width: 256
  frame_layers: 1
  norm: true
  context: convolution
  context_dim: 256
  context_layers: 2
  student_layers: 10
  student_attention: true
  student_width: 512
  clusters: 512
loss:
  predictor: convolution
  steps: 6
  offset: 1
  negatives: 256
  negatives_from: window
  target_dim: 64
  temperature: 8
  mask: 0.5
  unmasked_weight: 0.1
data:
  window: 64000
batch_size: 128
learning_rate: 1e-3
optim:
  schedule: linear
  warmup: 200
  muon: 5
  weight_decay: 0.05
  clip: 1

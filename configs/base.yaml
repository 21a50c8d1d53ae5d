# The default, sized for half an hour to a day on a CPU. It made checkpoint=pretrained
model:
  frontend: centred
  cepstra: 13
  stride: 2
  width: 192
  frame_layers: 1
  norm: true
  context: convolution
  context_dim: 192
  context_layers: 2
  student_layers: 9
  student_width: 192
  student_attention: true
loss:
  predictor: convolution
  steps: 8
  offset: 1
  negatives_from: window
  target_dim: 64
  temperature: 8
  mask: 0.5
  unmasked_weight: 0.1
data:
  window: 32000
batch_size: 24
learning_rate: 2e-3
optim:
  schedule: linear
  warmup: 20
  muon: 5
  weight_decay: 0.05

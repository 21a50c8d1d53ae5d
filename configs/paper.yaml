# van den Oord, Li and Vinyals 2018: Representation Learning with Contrastive Predictive Coding
model:
  frontend: waveform
  cepstra: 0
  stride: 1
  width: 512
  frame_layers: 0
  norm: false
  context: gru
  context_dim: 256
  context_layers: 1
  dropout: 0
  voice_dim: 0
loss:
  predictor: linear
  dropout: 0
  steps: 12
  offset: 0
  negatives: 10
  negatives_from: batch
  target_dim: 0
  temperature: 1
augment:
  speed: 0
data:
  window: 20480
batch_size: 8
learning_rate: 2e-4
optim:
  schedule: constant
  weight_decay: 0
  clip: null

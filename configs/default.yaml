# CPC, a student of its clusters, and a voice. It looks at the whole utterance
extends: neutral
stages: [cpc, student, voice]
model:
  frontend: centred
  normalise_over: speech
  cepstra: 13
  stride: 2
  width: 128
  frame_layers: 1
  norm: true
  context: convolution
  context_dim: 128
  context_layers: 2
loss:
  predictor: convolution
  steps: 6
  offset: 1
  negatives_from: window
  target_dim: 64
  temperature: 8
student:
  normalise_over: speech
  posterior_temperature: 1.5
  hidden_gain: 1
  hidden_whitening: 0.6
  detail_gain: 0.65
data:
  window: 32000
batch_size: 24
learning_rate: 2e-3
optim:
  schedule: linear
  warmup: 20
  muon: 5
  weight_decay: 0.05

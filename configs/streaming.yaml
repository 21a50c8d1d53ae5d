# A causal network that looks 27.5 ms ahead, with a slow branch for the speaker
extends: neutral
model:
  cepstra: 16
  stride: 2
  frame_layers: 2
  norm: true
  dropout: 0.2
  slow_dim: 20
loss:
  steps: 4
  offset: 2
  negatives_from: window
  target_dim: 64
  temperature: 8
  dropout: 0.35
augment:
  speed: 0.1
batch_size: 32
learning_rate: 4e-3
optim:
  schedule: cosine
  decay_epochs: 20
  weight_decay: 0.3
  clip: 1

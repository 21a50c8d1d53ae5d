# Rivière, Joulin, Mazaré and Dupoux 2020: Unsupervised pretraining transfers well across languages
model:
  frontend: waveform
  cepstra: 0
  stride: 1
  width: 256
  frame_layers: 0
  norm: true
  context: lstm
  context_dim: 256
  context_layers: 1
  dropout: 0
  voice_dim: 0
loss:
  predictor: transformer
  feedforward: 2048
  dropout: 0.1
  steps: 12
  offset: 0
  negatives: 128
  negatives_from: speaker
  target_dim: 0
  temperature: 256  # scores are means over the channels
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

# Rivière, Joulin, Mazaré and Dupoux 2020: Unsupervised pretraining transfers well across languages
extends: neutral
model:
  frontend: waveform
  width: 256
  norm: true
  context: lstm
  context_dim: 256
loss:
  predictor: transformer
  feedforward: 2048
  positions: 116
  dropout: 0.1
  steps: 12
  negatives: 128
  negatives_from: speaker
  temperature: 256  # scores are means over the channels
data:
  window: 20480
batch_size: 8
learning_rate: 2e-4
validation:
  windows: 64

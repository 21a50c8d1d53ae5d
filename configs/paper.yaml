# van den Oord, Li and Vinyals 2018: Representation Learning with Contrastive Predictive Coding
extends: neutral
model:
  frontend: waveform
  width: 512
  context: gru
  context_dim: 256
loss:
  predictor: linear
  steps: 12
  negatives: 10
  negatives_from: batch
data:
  window: 20480
batch_size: 8
learning_rate: 2e-4
validation:
  windows: 64

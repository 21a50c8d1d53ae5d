# A student that learns the frames of `teacher`, and a voice
extends: default
stages: [distil, voice]
student:
  layers: 12
  width: 256
  attention: true
  vtlp: 0.12
  equalisation: 0.3
  telephone: 0.1
  hidden_gain: null  # the prediction is a linear map of it
  hidden_whitening: 0
  posterior_temperature: 2
  detail_gain: 0.25
voice:
  layers: 3
  width: 192
  embedding_dim: 192
  supervector_gain: 0.7
speaker:
  crop: 2
data:
  window: 51200
batch_size: 16
optim:
  clip: 5

# What `finetune` changes in the default recipe
batch_size: auto
learning_rate: 1.5e-3
finetune:
  head_share: 0.15
augment:
  speed: 0.1
optim:
  weight_decay: 0.1
  clip: 5
validation:
  best: error.valid

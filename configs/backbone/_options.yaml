# What all backbones share.
_target_: metriclab.models.backbone.Backbone
library: timm
pretrained: true
weights: null  # a local file, in place of the download
frozen: false  # train the head alone
train_blocks: auto  # how many of the last blocks train: a third of a pretrained transformer's; null: all
drop_tokens: auto  # the fraction of a transformer's patches that those blocks go without, in training: a half
freeze_mlp: false  # keep the matrices of a transformer's MLPs fixed, which saves about a quarter of a step
blend: 0.0  # after training, the weights go this fraction of the way back to where they started
freeze_batch_norm: auto  # frozen, unless the network starts from scratch

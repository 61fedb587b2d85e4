# Adds the accuracy of k-NN and of an alternating forest, fitted on part of each class and scored on the rest.
defaults:
  - auto
  - _self_

extras: [knn, forest]

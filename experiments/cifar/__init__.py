"""Small-image classification with mixup and cutmix: a ResNet, a ConvMixer, or a class tree of them."""

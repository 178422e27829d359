"""ResNet image classification on class folders: ImageNet, pretrained weights, or fine-tuning."""

"""Semantic segmentation of the images and masks in list files, with a UNet or a ResNet."""

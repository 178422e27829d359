"""Faster R-CNN on one feature map, with fixed shapes, that gives one box and one feature for each region."""

"""The same models in other frameworks, written as their users write them. Only these modules import PyTorch."""

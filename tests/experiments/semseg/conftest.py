from tests.experiments.shared.resnets import shallow

__all__ = ["shallow"]

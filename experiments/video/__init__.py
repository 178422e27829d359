"""Video classification with a temporal-shift ResNet, from video files, frame folders or Kinetics pickles."""

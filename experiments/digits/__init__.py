"""A small CNN on the handwritten digits that come with scikit-learn. Needs no download."""

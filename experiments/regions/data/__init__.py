"""Images with boxes and sentences: the two file layouts, and the arrays that the model is given."""

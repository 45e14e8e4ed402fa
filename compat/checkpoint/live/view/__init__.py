"""A running model and its optimizer, seen as the plain model's tensors and this rank's pieces of them."""

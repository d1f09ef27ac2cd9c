"""Seeds all code that draws outside the loaders: the model's steps, the weight update and the hooks."""

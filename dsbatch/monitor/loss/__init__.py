"""Reading a loss from its autograd graph, and weighting it so that regrouping keeps the gradient."""

"""A task of the user's own: any model, data sets, loss and scores."""

"""The formats of labels, one in each file. `discovery` chooses among them."""

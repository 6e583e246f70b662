"""Count the parameters and the operations of a model, and measure its time and memory."""

"""The LbChat paper."""
